"""Runs TensorRT's samples whose models must be downloaded, each on a small seeded model with the same interface.

What a sample last copies to the device and back is compared with onnxruntime. That has no EfficientNMS_TRT, so
EfficientDet is compared with an engine from tactica's own API.
"""

import ctypes
import json
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
from cuda.bindings import runtime as cudart
from PIL import Image

import tactica

TOLERANCE = 1e-2
rng = np.random.default_rng(0)
sent: list[bytes] = []
received: list[bytes] = []


def record_copies() -> None:
    copy = cudart.cudaMemcpy

    def recorded(target, source, nbytes, kind, stream=0):
        cudart.cudaStreamSynchronize(stream)
        status, is_upload = copy(target, source, nbytes, kind), kind == cudart.cudaMemcpyKind.cudaMemcpyHostToDevice
        (sent if is_upload else received).append(ctypes.string_at(int(source if is_upload else target), int(nbytes)))
        return status

    cudart.cudaMemcpy = cudart.cudaMemcpyAsync = recorded


def save(path: str, text: str, **weights: np.ndarray | tuple[int, ...]) -> str:
    """A weight that is given as a shape is seeded."""
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 17]> main ' + text)
    for name, given in weights.items():
        array = np.float32(rng.normal(0, np.prod(given[1:]) ** -0.5, given)) if isinstance(given, tuple) else given
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return path


def pictures(*paths: str) -> None:
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize((64, 64)).save(path)


def compare(path: str, *shapes: tuple[int, ...]) -> float:
    """The error of the last run. `shapes` are those of its inputs, at the start of their buffers."""
    graph, inputs = onnx.load(path).graph, {}
    for value, shape, data in zip(graph.input, shapes, sent[-len(shapes) :], strict=True):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        inputs[value.name] = np.frombuffer(data, dtype, np.prod(shape)).reshape(shape)
    if any(node.op_type == "EfficientNMS_TRT" for node in graph.node):
        wanted = list(tactica.build(path, device="cpu", precision="fp32").run(inputs).values())
    else:
        wanted = onnxruntime.InferenceSession(path).run(None, inputs)
    pairs = zip(received[-len(wanted) :], map(np.ravel, wanted), strict=True)
    return float(np.max([np.linalg.norm(np.frombuffer(data, x.dtype) - x) / np.linalg.norm(x) for data, x in pairs]))


def script(path: Path, *arguments: object, name: str = "__main__") -> SimpleNamespace:
    sys.argv[:] = map(str, (path, *arguments))
    sys.path.insert(0, str(path.parent))
    return SimpleNamespace(**runpy.run_path(str(path), run_name=name))


def classifier(path: str, name: str) -> str:
    text = f"""(float[1,3,224,224] "{name}") => (float[1,5] y) {{
        a = Conv<strides = [16, 16]>("{name}", w)  b = Relu(a)  c = Flatten(b)  y = Gemm<transB = 1>(c, v) }}"""
    return save(path, text, w=(4, 3, 16, 16), v=(5, 784))


def resnet(folder: Path) -> float:
    pictures("binoculars.jpeg", "reflex_camera.jpeg", "tabby_tiger_cat.jpg")
    Path("class_labels.txt").write_text("a\n" * 5)  # A sample succeeds if its label is part of the file's name.
    model = classifier("ResNet50.onnx", "gpu_0/data_0")
    for path in sorted(folder.glob("*.py")):
        script(path, "-d", ".")
    return compare(model, (1, 3, 224, 224))


def notebook(folder: Path) -> float:
    """The lines that install, download or display are left out."""
    model = classifier("efficientnet-b0.onnx", "x")
    pictures("test_image.jpg")
    Path("imagenet_classes.txt").write_text("Samoyed\n" * 5)
    cells = json.loads((folder / "main.ipynb").read_text())["cells"]
    lines = (line.rstrip("\n") for cell in cells if cell["cell_type"] == "code" for line in cell["source"])
    left_out = ("%", "download_file(", "from IPython", "display(")
    exec("\n".join(line for line in lines if not line.startswith(left_out)), {})
    return compare(model, (1, 3, 224, 224))


def yolo(folder: Path) -> float:
    text = """(float[64,3,608,608] x) => (float[64,255,19,19] a, float[64,255,38,38] b, float[64,255,76,76] c) {
        a = Conv<strides = [32, 32]>(x, w)  b = Conv<strides = [16, 16]>(x, w, v)
        c = Conv<strides = [8, 8]>(x, w, v) }"""
    weights = {"w": np.float32(rng.normal(0, 1.2, (255, 3, 1, 1))), "v": np.full(255, -4, np.float32)}
    pictures("samples/python/yolov3_onnx/dog.jpg")
    save("yolov3.onnx", text, **weights)
    script(folder / "onnx_to_tensorrt.py", "-d", ".")
    return compare(save("one.onnx", text.replace("[64,", "[1,"), **weights), (1, 3, 608, 608))


def faster_rcnn(folder: Path) -> float:
    text = """(float[3,H,W] image) => (float[?,4] boxes, int64[?] labels, float[?] scores) {
        batch = Unsqueeze(image, first)  a = Conv<strides = [32, 32]>(batch, w)  columns = Reshape(a, shape)
        rows = Transpose(columns)  best = ReduceMax<axes = [1], keepdims = 0>(rows)  kept = Greater(best, level)
        boxes = Compress<axis = 0>(rows, kept)  scores = Compress(best, kept)
        labels = ArgMax<axis = 1, keepdims = 0>(boxes) }"""
    model = save("m.onnx", text, w=(4, 3, 1, 1), first=np.int64([0]), shape=np.int64([4, -1]), level=np.array(40, "f"))
    pictures("image.png")
    script(folder / "build_engine.py", "-o", model, "-e", "m.trt")
    script(folder / "infer.py", "-e", "m.trt", "-i", "image.png", "-l", folder / "labels_coco_80.txt")
    return compare(model, (3, 800, 800))


def efficientdet(folder: Path) -> float:
    """Its `main` for inference needs NumPy 1, so its class is called."""
    text = """(float[1,64,64,3] x) => (int32[1,1] n, float[1,8,4] b, float[1,8] s, int32[1,8] c) {
        rows = Reshape(x, shape)  boxes = MatMul(rows, w)  scores = MatMul(rows, v)
        n, b, s, c = EfficientNMS_TRT<max_output_boxes = 8, score_threshold = 0.1>(boxes, scores) }"""
    model = save("m.onnx", text, w=(768, 4), v=(768, 3), shape=np.int64([1, 16, 768]))
    script(folder / "build_engine.py", "-o", model, "-e", "m.trt")
    image = rng.random((1, 64, 64, 3), np.float32)
    script(folder / "infer.py", name="infer").TensorRTInfer("m.trt").infer(image)
    return compare(model, image.shape)


def bidaf(folder: Path) -> float:
    """The sample asserts that the answer is the third word with the real weights, and not with ones."""
    text = """(int32[C,1] CategoryMapper_4, int32[C,1,1,16] CategoryMapper_5, int32[Q,1] CategoryMapper_6,
        int32[Q,1,1,16] CategoryMapper_7) => (int64[1] start, int64[1] end) {
        a = Gather(W_0, CategoryMapper_4)  b = Gather(Parameter576_B_0, CategoryMapper_4)
        start = ArgMax<keepdims = 0>(a)  end = ArgMax<keepdims = 0>(b) }"""
    weights = dict.fromkeys(("W_0", "Parameter576_B_0"), np.eye(16, dtype=np.float32)[2])
    for name, array in weights.items():
        np.save(name, array)
    model = save("bidaf-modified.onnx", text, **weights)
    shapes = (10, 1), (10, 1, 1, 16), (6, 1), (6, 1, 1, 16)
    sys.modules["data_processing"] = SimpleNamespace(  # Its own downloads a tokenizer.
        preprocess=lambda text: (np.array(text.split()), None),
        get_inputs=lambda *_: [np.arange(np.prod(shape), dtype=np.int32) for shape in shapes],
    )
    script(folder / "build_and_refit_engine.py")
    return compare(model, *shapes)


SAMPLES = {
    **dict.fromkeys(("introductory_parser_samples", "simple_progress_monitor", "sample_weight_stripping"), resnet),
    "efficientdet": efficientdet,
    "refactored/1_run_onnx_with_tensorrt": notebook,
    "yolov3_onnx": yolo,
    "dds_faster_rcnn": faster_rcnn,
    "engine_refit_onnx_bidaf": bidaf,
}

if __name__ == "__main__":
    root, name = sys.argv[1:]
    os.makedirs(name, exist_ok=True)
    os.chdir(name)
    record_copies()
    error = SAMPLES[name](Path(root) / name)
    print(f"\nresult: {name} {error:.0e}")
    if not error <= TOLERANCE:
        raise AssertionError(f"{name} differs from its reference")
