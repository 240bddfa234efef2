"""Embed each line of a text file with MiniLM in a Ray Data job, and write Parquet. See docs/serving.md.

pip install "tokenizers>=1" huggingface_hub
hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx tokenizer.json --local-dir minilm
python examples/embed.py minilm/onnx/model.onnx minilm/tokenizer.json lines.txt embeddings
"""

import argparse
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, Truncation

import tactica
from tactica.serving import Predictor, local_ray

MAX_ROWS, MAX_TOKENS = 32, 256
INPUTS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def padded(rows):
    length = max(map(len, rows))
    return np.array([[*row, *[0] * (length - len(row))] for row in rows], np.int64)


class Embedder:
    def __init__(self, engine, tokenizer):
        self.predict, self.tokenizer = Predictor(engine), Tokenizer.from_str(tokenizer).compile()

    def __call__(self, batch):
        lines = [self.tokenizer.encode(text, padding=None, truncation=Truncation(MAX_TOKENS)) for text in batch["text"]]
        tokens = {name: padded([getattr(line, field) for line in lines]) for name, field in INPUTS.items()}
        total = (self.predict(tokens)["last_hidden_state"] * (tokens["attention_mask"][..., None] > 0)).sum(axis=1)
        return {"text": batch["text"], "embedding": total / np.linalg.norm(total, axis=1, keepdims=True)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="MiniLM's model.onnx")
    parser.add_argument("tokenizer", type=Path, help="its tokenizer.json")
    parser.add_argument("text", type=Path, help="UTF-8, one text a line; empty lines are left out")
    parser.add_argument("output", type=Path, help="a new folder for the Parquet files")
    given = parser.parse_args()
    for path in (given.model, given.tokenizer, given.text):
        if not path.is_file():
            parser.error(f"{path} is not a file")
    if given.output.exists():
        parser.error(f"{given.output} already exists")
    engine = tactica.build(given.model, [dict.fromkeys(INPUTS, ((1, 1), (MAX_ROWS, 64), (MAX_ROWS, MAX_TOKENS)))])
    with local_ray():
        import ray

        # The worker asks for no core, so that reading and writing can go on even on a machine with one.
        ray.data.read_text(str(given.text.resolve())).map_batches(
            Embedder,
            fn_constructor_args=(ray.put(engine.to_bytes()), given.tokenizer.read_text(encoding="utf-8")),
            batch_size=MAX_ROWS,
            compute=ray.data.ActorPoolStrategy(size=1),
            num_cpus=0,
            num_gpus=int(engine.device != "cpu"),
        ).write_parquet(str(given.output.resolve()))
    print(f"Wrote {given.output}")


if __name__ == "__main__":
    main()
