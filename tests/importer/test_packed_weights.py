import numpy as np
import onnx
import pytest
from one_node import built, by_the_standard, one_node

from tactica.importer.ops.packed import _FORMATS


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="needs onnx 1.24")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", _FORMATS)
def test_any_bytes_decode_as_the_standard_says(device, name):
    count, size, _ = _FORMATS[name]
    x = np.random.default_rng(0).integers(0, 256, 400 * size, np.uint8)
    made, (inputs,) = one_node("DequantizePacked", [x], opset=29, format=name, shape=[200, 2 * count])
    np.testing.assert_array_equal(built(made, device).run(inputs)["y"], by_the_standard(made, inputs)["y"], strict=True)
