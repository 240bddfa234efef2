"""Stream a language model's answer from its ONNX file. It needs transformers. See docs/decoders.md."""

import argparse
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer, TextStreamer

import tactica


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", type=Path, help="a decoder with a KV cache, such as SmolLM2-135M-Instruct's model.onnx"
    )
    parser.add_argument("prompt")
    parser.add_argument("--tokenizer", help="its name or folder; the model's folder by default")
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--precision", default="fp16")
    given = parser.parse_args()
    if not given.model.is_file():
        parser.error(f"{given.model} is not a file")

    tokenizer = AutoTokenizer.from_pretrained(given.tokenizer or given.model.parent)
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": given.prompt}]
        ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
    else:
        ids = tokenizer.encode(given.prompt)

    capacity = max(len(ids) + given.tokens, 2048)  # With the same capacity, a later run finds its kernels cached.
    engine = tactica.build(given.model, precision=given.precision, state="auto", capacity=capacity)
    printer = TextStreamer(tokenizer, skip_special_tokens=True)
    for token in engine.context().generate(
        ids, given.tokens, temperature=given.temperature, stop=tokenizer.eos_token_id
    ):
        printer.put(np.array([token]))
    printer.end()


if __name__ == "__main__":
    main()
