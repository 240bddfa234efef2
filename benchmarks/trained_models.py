"""Trained models of many kinds, each as an ONNX file with real inputs. It downloads them from Hugging Face."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Batch = dict[str, np.ndarray]
_PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_PHONEMES = "pˈæk maɪ bˈɑːks wɪð fˈaɪv dˈʌzən lˈɪkɚ dʒˈʌɡz, ænd sˈɛnd ðɛm hˈoʊm bɪfˌoːɹ ðə wˈɪntɚ."  # noqa: RUF001


@dataclass(frozen=True)
class Trained:
    kind: str
    repository: str
    inputs: Callable[[str], Batch]
    """Given the repository."""
    source: str
    """An ONNX file of the repository, or the class of `transformers` whose results are exported."""
    outputs: tuple[str, ...] = ("logits",)

    def write(self, inputs: Batch, path: Path) -> None:
        if self.source.endswith(".onnx"):
            from huggingface_hub import hf_hub_download

            shutil.copyfile(hf_hub_download(self.repository, self.source), path)
            return
        import torch
        import transformers

        net = getattr(transformers, self.source).from_pretrained(self.repository, dtype=torch.float32)
        net.config.use_cache, outputs = False, self.outputs

        class Named(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.net = net

            def forward(self, *given: torch.Tensor) -> tuple[Any, ...]:
                results = self.net(**dict(zip(inputs, given, strict=True)))
                return tuple(results[name] for name in outputs)

        names = {"input_names": list(inputs), "output_names": list(outputs)}
        with torch.no_grad():
            example = tuple(map(torch.from_numpy, inputs.values()))
            torch.onnx.export(Named().eval(), example, path, opset_version=17, dynamo=False, **names)


def _text(repository: str, tokens: int = 96, names: tuple[str, ...] = ("input_ids", "attention_mask")) -> Batch:
    """A paragraph of this project's license, padded."""
    from transformers import AutoTokenizer

    parts = (Path(__file__).parents[1] / "LICENSE").read_text(encoding="utf-8").split("\n\n")
    paragraph = next(" ".join(part.split()) for part in parts if len(part.split()) > 45)
    tokenizer = AutoTokenizer.from_pretrained(repository)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    encoded = tokenizer([paragraph], padding="max_length", max_length=tokens, truncation=True)
    return {name: np.int64(encoded.get(name, np.zeros((1, tokens)))) for name in names}


def _typed_text(repository: str) -> Batch:
    return _text(repository, names=("input_ids", "attention_mask", "token_type_ids"))


def _text_and_answer(repository: str) -> Batch:
    batch = _text(repository)
    return batch | {"decoder_input_ids": np.pad(batch["input_ids"][:, :23], ((0, 0), (1, 0)))}


def _late_text(repository: str) -> Batch:
    """At positions beyond 2048, where float16 skips integers."""
    return _text(repository, 48) | {"position_ids": np.arange(7000, 7048)[None]}


def _photo(repository: str, side: int = 224) -> Batch:
    from PIL import Image
    from skimage import data

    pixels = np.asarray(Image.fromarray(data.chelsea()).resize((side, side))) / 255
    normal = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {"pixel_values": np.ascontiguousarray(normal.transpose(2, 0, 1)[None], np.float32)}


def _phonemes(repository: str) -> Batch:
    """With no noise, so that two runs can be compared."""
    from huggingface_hub import hf_hub_download

    table = json.loads(Path(hf_hub_download(repository, _PIPER[1] + ".json")).read_text("utf-8"))["phoneme_id_map"]
    ids = [*(number for symbol in "^" + _PHONEMES for number in (*table[symbol], *table["_"])), *table["$"]]
    return {"input": np.int64([ids]), "input_lengths": np.int64([len(ids)]), "scales": np.float32([0, 1, 0])}


def _speech(repository: str) -> Batch:
    """Piper's sentence, at 16 kHz."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from scipy.signal import resample_poly
    from transformers import AutoFeatureExtractor

    (sound,) = onnxruntime.InferenceSession(hf_hub_download(*_PIPER)).run(None, _phonemes(_PIPER[0]))
    extract = AutoFeatureExtractor.from_pretrained(repository)
    return dict(extract(resample_poly(sound.ravel(), 320, 441), sampling_rate=16000, return_tensors="np"))


def _speech_and_transcript(repository: str) -> Batch:
    from transformers import AutoTokenizer

    encoded = AutoTokenizer.from_pretrained(repository)([" Pack my box with five dozen liquor jugs"])
    return _speech(repository) | {
        f"decoder_{name}": np.int64(encoded[name]) for name in ("input_ids", "attention_mask")
    }


_HIDDEN = ("last_hidden_state",)
MODELS = {
    "t5_small": Trained("text encoder", "google-t5/t5-small", _text, "T5EncoderModel", _HIDDEN),
    "flan_t5_small": Trained("text to text", "google/flan-t5-small", _text_and_answer, "AutoModelForSeq2SeqLM"),
    "distilgpt2": Trained("GPT-2 decoder", "distilbert/distilgpt2", _text, "AutoModelForCausalLM"),
    "smollm2": Trained("Llama decoder", "HuggingFaceTB/SmolLM2-135M-Instruct", _late_text, "AutoModelForCausalLM"),
    "minilm": Trained("BERT encoder", "Xenova/all-MiniLM-L6-v2", _typed_text, "onnx/model.onnx"),
    "minilm_quantized": Trained("dynamic int8", "Xenova/all-MiniLM-L6-v2", _typed_text, "onnx/model_quantized.onnx"),
    "piper": Trained("text to speech", _PIPER[0], _phonemes, _PIPER[1]),
    "whisper_tiny": Trained(
        "speech to text", "openai/whisper-tiny", _speech_and_transcript, "AutoModelForSpeechSeq2Seq"
    ),
    "wav2vec2": Trained("speech to text", "facebook/wav2vec2-base-960h", _speech, "AutoModelForCTC"),
    "resnet50": Trained("image classes", "microsoft/resnet-50", _photo, "AutoModelForImageClassification"),
    "dinov2_small": Trained("vision transformer", "facebook/dinov2-small", _photo, "AutoModel", _HIDDEN),
    "detr": Trained(
        "detection",
        "facebook/detr-resnet-50",
        lambda repository: _photo(repository, 384),
        "AutoModelForObjectDetection",
        ("logits", "pred_boxes"),
    ),
}
