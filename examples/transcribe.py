"""Transcribe speech with Whisper's ONNX files. It needs transformers. See docs/decoders.md."""

import argparse
import wave
from pathlib import Path

import numpy as np
from transformers import WhisperProcessor

import tactica

RATE, SECONDS, POSITIONS = 16_000, 30, 448


def samples_of(path):
    with wave.open(str(path)) as file:
        if (file.getframerate(), file.getsampwidth()) != (RATE, 2):
            raise wave.Error(f"it has {8 * file.getsampwidth()} bits at {file.getframerate()} Hz")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        return frames.reshape(-1, file.getnchannels()).mean(axis=1) / 2**15


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with encoder_model.onnx and decoder_model_merged.onnx")
    parser.add_argument("speech", type=Path, help=f"a WAV file of 16 bits at {RATE} Hz")
    parser.add_argument("--processor", help="its name or folder; the model's folder by default")
    parser.add_argument("--language", default="en")
    parser.add_argument("--precision", default="fp16")
    given = parser.parse_args()
    try:
        samples = samples_of(given.speech)
    except (OSError, EOFError, wave.Error) as error:
        parser.error(f"{given.speech} is no WAV file of 16 bits at {RATE} Hz: {error}")

    processor = WhisperProcessor.from_pretrained(given.processor or given.folder)
    processor.tokenizer.set_prefix_tokens(given.language, "transcribe", predict_timestamps=False)
    prompt, end = processor.tokenizer.prefix_tokens, processor.tokenizer.eos_token_id
    shape = 1, processor.feature_extractor.feature_size, processor.feature_extractor.nb_max_frames
    options = {"precision": given.precision}
    encoder = tactica.build(given.folder / "encoder_model.onnx", {"input_features": [shape] * 3}, **options)
    profile = {"encoder_hidden_states": [encoder.outputs[0].shape] * 3}
    path = given.folder / "decoder_model_merged.onnx"
    decoder = tactica.build(path, profile, state="auto", capacity=POSITIONS, **options).context()

    for start in range(0, len(samples), RATE * SECONDS):
        features = processor(samples[start : start + RATE * SECONDS], sampling_rate=RATE, return_tensors="np")
        encoded = {"encoder_hidden_states": encoder.run(features.input_features)["last_hidden_state"]}
        tokens = list(decoder.generate(prompt, POSITIONS - len(prompt), stop=end, inputs=encoded))
        print(processor.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip())


if __name__ == "__main__":
    main()
