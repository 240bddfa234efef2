"""Calls the functions of scripts that build networks layer by layer, with seeded weights, and compares with PyTorch.

Their own `main` would download or train weights, and would print a result without checking it.
"""

import importlib.util
import json
import sys
from pathlib import Path

import numpy as np
import torch

TOLERANCE = 1e-2


def load(path: Path):
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def compare(name: str, got: np.ndarray, wanted: torch.Tensor) -> None:
    error = np.linalg.norm(got.ravel() - wanted.numpy().ravel()) / np.linalg.norm(wanted.numpy())
    print(f"result: {name} {error:.0e}")
    if not error <= TOLERANCE:
        raise AssertionError(f"{name} differs from PyTorch")


def lenet() -> torch.nn.Module:
    nn = torch.nn
    layers = {"conv1": nn.Conv2d(1, 6, 5), "a": nn.ReLU(), "b": nn.AvgPool2d(2), "conv2": nn.Conv2d(6, 16, 5)}
    layers |= {"c": nn.ReLU(), "d": nn.AvgPool2d(2), "e": nn.Flatten(), "fc1": nn.Linear(400, 120), "f": nn.ReLU()}
    layers |= {"fc2": nn.Linear(120, 84), "g": nn.ReLU(), "fc3": nn.Linear(84, 10), "h": nn.Softmax(1)}
    network = nn.Sequential()
    for name, layer in layers.items():
        network.add_module(name, layer)
    return network


def tensorrtx(path: Path) -> None:
    import tensorrt as trt
    import torchvision

    network = lenet() if path.stem == "lenet" else torchvision.models.get_model(path.stem)
    script = load(path)
    image = torch.randn(1, 1 if path.stem == "lenet" else 3, script.INPUT_H, script.INPUT_W)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1  # Its statistics become the image's, so that the signal reaches the last layer.
    network.train()(image)
    # The scripts' text format takes minutes to read.
    script.load_weights = lambda _: {name: array.numpy().ravel() for name, array in network.state_dict().items()}
    (getattr(script, "APIToModel", None) or script.API_to_model)(1)
    engine = trt.Runtime(trt.Logger()).deserialize_cuda_engine(next(Path().glob("*.engine")).read_bytes())
    context, cuda, wanted = engine.create_execution_context(), script.cuda, network.eval()(image)
    given, got, stream = image.numpy(), np.empty(wanted.shape, np.float32), cuda.Stream()
    memory = [cuda.mem_alloc(array.nbytes) for array in (given, got)]
    cuda.memcpy_htod_async(memory[0], given, stream)
    assert context.execute_async(bindings=list(map(int, memory)), stream_handle=stream.handle)
    cuda.memcpy_dtoh_async(got, memory[1], stream)
    stream.synchronize()
    next(Path().glob("*.engine")).unlink()
    compare(path.stem, got, wanted)


def mnist(path: Path) -> None:
    sample, image = load(path), torch.randn(1, 1, 28, 28)
    network, common = sample.model.Net().eval(), sample.common
    engine = sample.build_engine(network.state_dict())
    inputs, outputs, bindings = common.allocate_buffers(engine)
    np.copyto(inputs[0].host, image.numpy().ravel())
    with common.CudaStreamContext() as stream:
        (got,) = common.do_inference(engine.create_execution_context(), engine, bindings, inputs, outputs, stream)
    compare("mnist", torch.tensor(np.array(got)).log_softmax(0).numpy(), network(image))


def notebook(path: Path) -> None:
    """Its cells check their own result. The lines that install packages are left out."""
    cells = (cell["source"] for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code")
    exec("\n".join("".join(line for line in cell if line.lstrip()[:1] not in ("%", "!")) for cell in cells), {})


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for name in sys.argv[2:]:
        {"tensorrtx": tensorrtx, "mnist": mnist, "notebook": notebook}[sys.argv[1]](Path(name))
