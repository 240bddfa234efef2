"""tactica.compile and the backend of torch.compile give what the module gives. `make test-torch` runs these."""

import collections

import numpy as np
import pytest

import tactica

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
Pair = collections.namedtuple("Pair", ["low", "high"])


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(8, 24), torch.nn.BatchNorm1d(24)

    def forward(self, x, extra=None, *, twice=False):
        y = self.norm(self.linear(x)).relu() * (2 if twice else 1)
        y = y if extra is None else y + extra["shift"]
        return {"y": y, "ends": Pair(y.amin(1), y.amax(1)), "rows": x.shape[0], "none": None, "x": x}


@pytest.fixture
def head(device):
    torch.manual_seed(0)
    return Head().eval().to(device)


@pytest.fixture
def rows(device):
    return lambda count, width=8: torch.randn(count, width, device=device)


def agree(fast, module, *args, **kwargs):
    with torch.no_grad():
        torch.testing.assert_close(fast(*args, **kwargs), module(*args, **kwargs), rtol=3e-3, atol=3e-3)


def builds(caplog):
    return caplog.text.count("compiled again")


def test_it_takes_the_modules_arguments_and_gives_its_results(head, rows, caplog, device):
    fast = tactica.compile(head, {"x": rows(4), "extra": {"shift": rows(4, 24)}, "twice": True}, device=device)
    agree(fast, head, rows(4), {"shift": rows(4, 24)}, twice=True)
    agree(fast, head, twice=True, extra={"shift": rows(24, 4).T}, x=rows(4))
    assert [spec.name for spec in fast.engine.inputs] == ["x", "extra.shift"]
    assert builds(caplog) == 0
    agree(fast, head, rows(4), {"shift": rows(4, 24)}, twice=False)
    assert builds(caplog) == 1


@pytest.mark.parametrize("how", ["dynamic_shapes", "profiles"])
def test_a_dynamic_axis_needs_one_engine_which_can_be_saved(head, rows, how, tmp_path, caplog, device):
    given = {
        "dynamic_shapes": {"x": {0: torch.export.Dim("batch", min=1, max=9)}},
        "profiles": [{"x": ((1, 8), (1, 8), (9, 8))}],
    }
    fast = tactica.compile(head, rows(1), device=device, **{how: given[how]})
    for count in (1, 9, 4):
        agree(fast, head, rows(count))
    assert builds(caplog) == 0
    assert fast.engine.profiles[0].shapes == {"x": ((1, 8), (1, 8), (9, 8))}
    fast.save(tmp_path / "head.engine")
    got = tactica.load(tmp_path / "head.engine", device=device).run((x := rows(3)).cpu().numpy())
    np.testing.assert_allclose(got["y"], head(x)["y"].detach().cpu(), atol=3e-3)


def test_python_that_depends_on_a_size_is_traced_again(rows, caplog, device):
    def function(x):
        return x + 1 if x.shape[0] % 2 else x * 3

    fast = tactica.compile(function, rows(2), device=device)
    for count in (4, 6, 3, 1, 8, 5):
        agree(fast, function, rows(count))
    assert builds(caplog) == 2


def test_one_tensor_may_be_the_example_of_two_arguments(rows, device):
    def function(a, b):
        return a - 2 * b

    agree(
        tactica.compile(function, (rows(2).bfloat16(),) * 2, device=device),
        function,
        *rows(4).round().bfloat16().split(2),
    )


def test_a_grouped_gemm_takes_any_split_of_its_rows(device, caplog):
    def experts(x, weights, ends):
        return torch.nn.functional.grouped_mm(x, weights, offs=ends)

    def call(*counts):
        x, weights = (torch.randint(-3, 4, shape, device=device) for shape in ((sum(counts), 8), (4, 8, 16)))
        return x.bfloat16(), weights.bfloat16(), torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)

    fast = tactica.compile(experts, call(3, 3, 3, 3), dynamic_shapes=[{0: torch.export.Dim.AUTO}], device=device)
    for counts in ((3, 3, 3, 3), (0, 0, 9, 0), (1, 0, 0, 1), (4, 4, 1, 0), (1, 1, 1, 30), (0, 7, 0, 6)):
        x, weights, _ = given = call(*counts)
        wanted = torch.cat([part @ matrix for part, matrix in zip(x.split(counts), weights, strict=True)])
        torch.testing.assert_close(fast(*given), wanted, rtol=0, atol=0)
    assert builds(caplog) == 0


def test_what_no_engine_can_do_is_refused(head, rows):
    with pytest.raises(tactica.ModelError, match=r"changes .*norm\..* in place.*eval"):
        tactica.compile(head.train(), rows(4))
    with pytest.raises(tactica.ModelError, match="changes its argument 'x' in place"):
        tactica.compile(lambda x: x.mul_(2) + 1, rows(4))
    with pytest.raises(tactica.ModelError, match="result holds a Head"):
        tactica.compile(lambda x: (x + 1, head), rows(4))
    with pytest.raises(tactica.ShapeError, match="does not suit the module's arguments"):
        tactica.compile(head, {"y": rows(4)})


def test_a_backward_pass_fails_rather_than_leave_the_engine_out(head, rows, device):
    x = rows(4).requires_grad_()
    with pytest.raises(tactica.Error, match="no gradients"):
        (tactica.compile(head, x, device=device)(x)["y"].sum() + x.sum()).backward()


@pytest.fixture
def compiled(device):
    from tactica.pytorch.dynamo import backend

    torch.compiler.reset()
    return lambda module: torch.compile(module, backend=backend, options={"device": device})


def test_the_backend_follows_shapes_weights_and_instances(head, rows, compiled, caplog, device):
    fast = compiled(head)
    for count in (4, 5, 9):
        agree(fast, head, rows(count))
    assert caplog.text.count("WARNING") == 0
    head.load_state_dict({name: value + 1 for name, value in head.state_dict().items()})
    agree(fast, head, rows(5))
    other = Head().eval().to(device)
    agree(compiled(other), other, rows(5))
    assert (builds(caplog), "plain PyTorch" in caplog.text) == (1, False)


def test_the_backend_says_when_it_leaves_a_part_to_pytorch(rows, compiled, caplog):
    x = rows(2)
    wanted = 2 * x
    torch.testing.assert_close(compiled(lambda x: x.mul_(2) + 1)(x), wanted + 1)
    torch.testing.assert_close(x, wanted)
    assert "runs in plain PyTorch, since the module changes" in caplog.text
