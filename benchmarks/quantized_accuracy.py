"""Compare int8 and fp8 with fp32 on trained models, on inputs that calibration did not see. It needs no GPU.

It downloads the weights from Hugging Face, and needs torch, transformers, timm and scikit-image, whose photos it uses.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

import tactica
from benchmarks.layer_choices import choices_of

TEXT_MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert_base": "google-bert/bert-base-uncased",
}
IMAGE_MODELS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "vit_b16": "google/vit-base-patch16-224",
    "dinov2_small": "facebook/dinov2-small",
}
REPOSITORIES = TEXT_MODELS | IMAGE_MODELS
CALIBRATION_PHOTOS = ("astronaut", "rocket", "camera", "coins", "brick", "immunohistochemistry")
HELD_OUT_PHOTOS = ("chelsea", "coffee", "clock", "grass")
HELD_OUT_TEXTS = (
    "The ferry left an hour late, and by the time we saw the island the rain had stopped.",
    "Add the flour slowly, stirring all the while, then leave the dough to rise in a warm place for 40 minutes.",
    "Shares fell 3.2% on Tuesday after the company cut its forecast, blaming weak demand in Europe and Asia.",
    "why does my laptop keep dropping wifi?? already tried restarting the router",
)
TOKENS = 64
WANTED_COSINE = 0.99

Batch = dict[str, np.ndarray]


def views_of(photo: str, name: str) -> Batch:
    """The whole photo and its middle, normalized as the model was trained."""
    from PIL import Image
    from skimage import data

    image = Image.fromarray(getattr(data, photo)()).convert("RGB")
    middle = (image.width // 5, image.height // 5, image.width * 4 // 5, image.height * 4 // 5)
    pixels = np.stack([image.resize((224, 224), Image.Resampling.BILINEAR, box) for box in (None, middle)])
    mean, deviation = (0.5, 0.5) if name == "vit_b16" else ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    normal = (pixels / 255 - mean) / deviation
    return {"pixel_values": np.ascontiguousarray(normal.transpose(0, 3, 1, 2), np.float32)}


def paragraphs(name: str) -> list[Batch]:
    """Six pairs of paragraphs from this project's license, two more such pairs, and two pairs of everyday text."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(REPOSITORIES[name])
    text = (Path(__file__).parents[1] / "LICENSE").read_text(encoding="utf-8")
    texts = [*[" ".join(part.split()) for part in text.split("\n\n") if len(part.split()) > 25][:16], *HELD_OUT_TEXTS]
    options = {"padding": "max_length", "max_length": TOKENS, "truncation": True}
    encoded = (tokenizer(texts[start : start + 2], **options) for start in range(0, 20, 2))
    return [{key: np.array(batch[key], np.int64) for key in ("input_ids", "attention_mask")} for batch in encoded]


def data_for(name: str) -> tuple[list[Batch], list[Batch]]:
    """The batches for calibration, and those held out."""
    if name in TEXT_MODELS:
        batches = paragraphs(name)
    else:
        batches = [views_of(photo, name) for photo in (*CALIBRATION_PHOTOS, *HELD_OUT_PHOTOS)]
    return batches[:6], batches[6:]


def export(name: str, example: Batch, path: Path) -> None:
    """With one output: a classifier's logits, or else the last hidden state."""
    import torch
    import transformers

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            classifies = name.startswith(("resnet", "vit"))
            kind = transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
            self.net = kind.from_pretrained(REPOSITORIES[name])

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.net(**dict(zip(example, inputs, strict=True)))[0]

    path.parent.mkdir(parents=True, exist_ok=True)
    inputs = tuple(map(torch.from_numpy, example.values()))
    torch.onnx.export(FirstOutput().eval(), inputs, path, input_names=list(example), opset_version=17, dynamo=False)


def first_outputs(engine: tactica.Engine, batches: list[Batch]) -> np.ndarray:
    """One row for each photo or paragraph."""
    rows = np.concatenate([engine.run(batch)[engine.outputs[0].name] for batch in batches])
    return rows.reshape(len(rows), -1).astype(np.float64)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantized_accuracy", description=__doc__)
    parser.add_argument("models", type=Path, help="a folder for NAME/model.onnx, which is exported unless it is there")
    parser.add_argument("--only", nargs="+", choices=list(REPOSITORIES), default=list(REPOSITORIES))
    parser.add_argument("--precision", choices=["int8", "fp8"], default="int8")
    parser.add_argument("--method", choices=["minmax", "entropy", "percentile"], default="minmax")
    parser.add_argument("--device", default="cpu", help="on the CPU, the eight-bit engine simulates an sm_90 card")
    args = parser.parse_args()
    options = {"device": args.device, "effort": 0, "simulate": "sm_90" if args.device == "cpu" else None}

    print(
        "| Model | Layers in 16 bits | FLOPs in 8 bits | Cosine | Worst input | Build, s |\n|---|--:|--:|--:|--:|--:|"
    )
    holds = True
    for name in args.only:
        path, (seen, held_out) = args.models / name / "model.onnx", data_for(name)
        if not path.exists():
            export(name, seen[0], path)
        wanted = first_outputs(tactica.build(path, device=args.device, precision="fp32", effort=0), held_out)
        calibration, began = tactica.Calibration(seen, args.method), time.perf_counter()
        engine = tactica.build(path, precision=args.precision, calibration=calibration, **options)
        seconds, report, got = time.perf_counter() - began, engine.report.calibration, first_outputs(engine, held_out)
        each = (got * wanted).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(wanted, axis=1)
        whole = (got * wanted).sum() / np.linalg.norm(got) / np.linalg.norm(wanted)
        figures = f"{len(report.kept_in_16_bits)} | {report.eight_bit_share:.1%} | {whole:.4f} | {each.min():.4f}"
        print(f"| {name} | {figures} | {seconds:.0f} |", flush=True)
        print(f"{name}: {report}. Choices: {choices_of(list(report.ranges), report.cache)}", file=sys.stderr)
        holds &= whole >= WANTED_COSINE
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
