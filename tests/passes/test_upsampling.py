import numpy as np
import pytest
from optimizing import kinds, optimized
from support import check, model, noise


def upsampled(scales, kernel, pads):
    resize = 'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">'
    body = f"u = {resize}(x, , s) c = Conv<pads={pads}>(u, w, b) y = Relu(c)"
    weights = {"s": np.float32([1, 1, *scales]), "w": noise(5, 4, *kernel), "b": noise(5)}
    return model(f"(float[2,4,17,19] x) => (float[2,5,?,?] y) {{ {body} }}", weights)


@pytest.mark.parametrize(
    ("scales", "kernel", "pads", "taps"),
    [
        ((2, 2), (3, 3), [1, 1, 1, 1], (2, 2)),
        ((2, 2), (5, 3), [2, 0, 3, 0], (3, 2)),
        ((4, 1), (5, 3), [4, 1, 0, 1], (2, 3)),
        ((2, 2), (2, 2), [0, 0, 0, 0], (2, 2)),  # It is left alone, since it would need zero weights.
    ],
)
def test_a_convolution_reads_the_image_before_it_is_enlarged(scales, kernel, pads, taps, device):
    made = upsampled(scales, kernel, pads)
    graph = optimized(made)
    assert kinds(graph) == ["LoopNest", "Conv"]
    assert graph.contractions()[0].views["b"].shape[2:] == taps
    check(made, {"x": noise(2, 4, 17, 19)}, device=device)
