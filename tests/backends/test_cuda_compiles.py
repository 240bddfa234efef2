"""With no GPU: each family's kernels compile for each kind of card, and use its tensor cores."""

import dataclasses

import pytest
from cuda_cases import CASES
from support import model

import tactica
from tactica.backends.cuda import toolkit
from tactica.backends.cuda.backend import CudaBackend
from tactica.backends.cuda.target import Target
from tactica.backends.specs import LoopSpec
from tactica.compiler import pipeline

pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC; install the test-kernels extra")
FAMILIES = {"sm_75": {"mma"}, "sm_87": {"mma", "triton"}, "sm_90": {"hopper", "triton"}}


class Seen(Exception):
    pass


def steps_of(case, card, monkeypatch):
    """The specs that a build for the card would have to implement, and its setting."""

    def stop(selector, jobs):
        raise Seen([job.spec for job in jobs if job.each_run], selector.options)

    monkeypatch.setattr(pipeline, "backend_for", lambda *_: CudaBackend(Target.named(card)))
    monkeypatch.setattr(pipeline.Selector, "select", stop)
    with pytest.raises(Seen) as seen:
        tactica.build(case.model(), case.profiles(), "cpu", "fp16", effort=2)
    return seen.value.args


def compiled(backend, candidates):
    sources = [one.source for candidate in candidates for one in candidate.render().launches if one.source]
    try:
        results = backend.compile(sources, lambda: None)
    finally:
        backend.close()
    assert [result.error for result in results if result.error] == []
    return [result.blob for result in results]


@pytest.mark.parametrize("card", FAMILIES)
@pytest.mark.parametrize("name", ["product-few-rows", "conv-strided", "attention-32-padded", "attention-causal"])
def test_each_family_compiles_to_a_cubin(name, card, monkeypatch):
    found, setting = steps_of(CASES[name], card, monkeypatch)
    backend = CudaBackend(Target.named(card))
    (heavy,) = [spec for spec in found if not isinstance(spec, LoopSpec)]
    first = {c.name.split()[0]: c for c in reversed(backend.candidates(heavy, setting))}
    wanted = FAMILIES[card] - ({"triton"} if toolkit.why_unusable("triton") else set())
    assert wanted <= first.keys()
    assert all(blob.startswith(b"\x7fELF") for blob in compiled(backend, first.values()))


@pytest.mark.parametrize(
    ("card", "instructions"),
    [
        ("sm_75", [b"mma.sync.aligned.m16n8k8", b"ldmatrix"]),
        ("sm_87", [b"mma.sync.aligned.m16n8k16", b"cp.async"]),
        ("sm_90", [b"wgmma.mma_async", b"cp.async.bulk.tensor.4d", b"griddepcontrol.wait"]),
    ],
)
def test_a_convolution_uses_the_tensor_cores_without_triton(card, instructions, monkeypatch):
    monkeypatch.setenv("TACTICA_DISABLE", "triton")
    found, setting = steps_of(CASES["conv-3x3"], card, monkeypatch)
    backend = CudaBackend(dataclasses.replace(Target.named(card), as_ptx=True))
    (heavy,) = [spec for spec in found if not isinstance(spec, LoopSpec)]
    (ptx,) = compiled(backend, backend.candidates(heavy, setting)[:1])
    assert [instruction for instruction in instructions if instruction not in ptx] == []


@pytest.mark.parametrize("name", ["layer-norm", "transpose", "transpose-merged"])
def test_loops_move_sixteen_bytes_at_once(name, monkeypatch):
    (spec,), setting = steps_of(CASES[name], "sm_87", monkeypatch)
    backend = CudaBackend(dataclasses.replace(Target.named("sm_87"), as_ptx=True))
    (result,) = backend.compile([backend.generic(spec, setting).launches[0].source], lambda: None)
    assert b"ld.global.v4" in result.blob
    assert b"st.global.v4" in result.blob


def test_an_unknown_family_is_refused(monkeypatch):
    monkeypatch.setenv("TACTICA_DISABLE", "Triton, tritn")
    with pytest.raises(tactica.DeviceError, match=r"'tritn'.*triton, cublaslt"):
        CudaBackend(Target.named("sm_90"))


@pytest.mark.parametrize("card", FAMILIES)
@pytest.mark.parametrize("precision", ["fp16", "tf32"])
@pytest.mark.parametrize(
    ("shapes", "body"),
    [
        (("0,32", "32,32"), "MatMul(a, b)"),
        (("32,0", "0,32"), "MatMul(a, b)"),
        (("32,32", "32,0"), "MatMul(a, b)"),
        (("0,16,32", "0,32,32"), "MatMul(a, b)"),
        (("0,16,8,8", "16,16,3,3"), "Conv(a, b)"),
        (("2,0,32", "2,32,32"), "MatMul(a, b) s = Softmax(y0) y = MatMul(s, b)"),
        (("0,32,32", "0,32,32"), "MatMul(a, b) s = Softmax(y0) y = MatMul(s, b)"),
    ],
)
def test_empty_products_are_planned_quietly(card, precision, shapes, body):
    result = "y0" if "y0" in body else "y"
    rank = ",".join("?" * len(shapes[0].split(",")))
    made = model(f"(float[{shapes[0]}] a, float[{shapes[1]}] b) => (float[{rank}] y) {{ {result} = {body} }}")
    report = tactica.build(made, device="cpu", precision=precision, targets=[card]).report
    assert not [line for line in report.fallbacks if "generic" in line or "Passed over" in line]
