"""Time generated loops on large tensors, against the bandwidth of the driver's own copy."""

import statistics
from functools import partial

import numpy as np
import onnx

import tactica
from benchmarks.report import markdown
from tactica.runtime.discovery import open_device

ROWS, COLUMNS = 32768, 4096
MATRIX, IMAGES = (ROWS, COLUMNS), (128, 256, 64, 64)
LOOPS = {
    "Add": (MATRIX, "y = Add(x, row)"),
    "GELU": (MATRIX, "y = Gelu(x)"),
    "Sum of each row": (MATRIX, "y = ReduceSum(x, last)"),
    "Sum of each column": (MATRIX, "y = ReduceSum(x, first)"),
    "Maximum of all": (MATRIX, "y = ReduceMax(x)"),
    "Softmax": (MATRIX, "y = Softmax(x)"),
    "LayerNorm": (MATRIX, "y = LayerNormalization(x, row, row)"),
    "Transpose": (MATRIX, "y = Transpose(x)"),
    "NCHW to NHWC": (IMAGES, "y = Transpose <perm = [0, 2, 3, 1]> (x)"),
}
TYPES = {"float": np.float32, "float16": np.float16}


def milliseconds(elapsed, call) -> float:
    for _ in range(3):
        call()
    return statistics.median(elapsed(lambda: [call() for _ in range(10)]) / 10 for _ in range(5))


def copy_bytes_per_ms() -> float:
    device, nbytes = open_device("cuda"), ROWS * COLUMNS * 4
    queue, source, target = device.queue(), device.allocate(nbytes), device.allocate(nbytes)
    queue.begin(None)
    return 2 * nbytes / milliseconds(queue.elapsed, partial(queue.copy, target.address, source.address, nbytes))


def build(shape: tuple[int, ...], body: str, kind: str) -> tactica.Engine:
    dims = ",".join(map(str, shape))
    signature = f"({kind}[{dims}] x) => ({kind}[{','.join('?' * len(shape))}] y)"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> main {signature} {{ {body} }}')
    weights = {"row": np.ones(COLUMNS, TYPES[kind]), "first": np.array([0]), "last": np.array([-1])}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    return tactica.build(model, device="cuda")


def main() -> None:
    copying, shares = copy_bytes_per_ms(), {title: [] for title in LOOPS}
    for kind, dtype in TYPES.items():
        values = np.tile(np.random.default_rng(0).standard_normal(ROWS * COLUMNS // 64).astype(dtype), 64)
        for title, (shape, body) in LOOPS.items():
            context = build(shape, body, kind).context()
            inputs = {"x": context.to_device(values.reshape(shape))}
            outputs = context.run(inputs)
            moved = values.nbytes + int(np.prod(outputs["y"].shape)) * values.itemsize
            rate = moved / milliseconds(context.elapsed, partial(context.run, inputs, outputs))
            shares[title].append(f"{rate / copying:.0%}")
    print(f"{open_device('cuda').description} copies {copying / 1e9:.2f} TB/s, read plus written.\n")
    print(markdown(["Loop", "float32", "float16"], ([title, *row] for title, row in shares.items())))


if __name__ == "__main__":
    main()
