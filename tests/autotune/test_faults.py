"""A build outlives every fault of a fast tactic, of the timer and of the tuner itself, and its engine is right."""

import contextlib
import json
import re
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import assert_close, check, model, noise, reference

import tactica
from tactica.backends.cpu.compiler import find_compiler
from tactica.backends.specs import GemmSpec, LoopSpec
from tactica.backends.tactics import NAME, Candidate
from tactica.compiler.pipeline import backend_for
from tactica.ir import scalars, sizes
from tactica.ir.rewrite import Rewriter
from tactica.report import Cause
from tactica.runtime.device import TimerError, Unsupported
from tactica.runtime.discovery import open_device

DENSE = model('(float[N,32] x) => (float[N,48] y) { ["dense"] p = MatMul(x, w)  y = Relu(p) }', {"w": noise(32, 48)})
OPT_ROWS = 64
PROFILES = [{"x": ((1, 32), (OPT_ROWS, 32), (128, 32))}]


@pytest.fixture
def backend_class(device):
    if device == "cpu" and find_compiler() is None:
        pytest.skip("the faults are written in C")
    with contextlib.closing(backend_for(open_device(device))) as backend:
        return type(backend)


@pytest.fixture
def build(device, tmp_path):
    """A tuned build with a timing cache of the test's own, checked at min, opt, max and between."""

    def checked(**options):
        runs = ({"x": noise(rows, 32)} for rows in (1, OPT_ROWS, 128, 37))
        options = {"effort": 1, "timing_cache": tmp_path / "timings", **options}
        return check(DENSE, *runs, device=device, profiles=PROFILES, **options).report

    return checked


def starting_with(statement, rendered):
    """The same kernels, each of which first does something else."""

    def changed(source):
        text, count = re.subn(rf"({NAME}\([^{{]*\{{)", rf"\1 {statement}", source.template, count=1)
        assert count == 1
        return replace(source, template=text)

    return replace(rendered, launches=tuple(replace(one, source=changed(one.source)) for one in rendered.launches))


def storing(spec, **changes):
    return replace(spec.generic, store=replace(spec.generic.store, **changes))


def off_by_one_except_at_opt(spec):
    value = spec.generic.store.value
    return storing(spec, value=scalars.select(sizes.eq(spec.rows, OPT_ROWS), value, value + 1))


def cannot_render(loop, spec):
    raise NotImplementedError("no such tile")


# A GPU's compiler drops an empty loop, even on a volatile. This one ends by itself, in some 20 s.
SPIN = """
#ifdef __CUDA_ARCH__
for (const i64 began = clock64(); clock64() - began < 40000000000LL;) {}
#else
for (volatile int on = 1; on;) {}
#endif
"""
# How to make each from a renderer of loops and a product, and what the build must say of it.
FAULTS = {
    "unrendered": (cannot_render, "no such tile"),
    "uncompiled": (lambda loop, spec: starting_with("this is not C;", loop(spec.generic)), "does not compile"),
    "crashing": (
        lambda loop, spec: starting_with("*(volatile int*)8 = 1;", loop(spec.generic)),
        "crashed its process|failed to run",
    ),
    "hanging": (lambda loop, spec: starting_with(SPIN, loop(spec.generic)), "hung"),
    "wrong": (lambda loop, spec: loop(storing(spec, value=spec.generic.store.value * 1.01)), "answers wrongly"),
    "idle": (lambda loop, spec: starting_with("return;", loop(spec.generic)), "answers wrongly"),
    "overrunning": (
        lambda loop, spec: loop(storing(spec, address=spec.generic.store.address + 1)),
        "writes outside its output",
    ),
    "fragile": (lambda loop, spec: loop(off_by_one_except_at_opt(spec)), "at another shape it answers wrongly"),
}


@pytest.fixture
def inject(backend_class, monkeypatch):
    """Offers faulty tactics for each product, before the best two real ones or in their place."""
    real = backend_class.candidates

    def offer(*names, alone=False):
        def candidates(self, spec, setting):
            if not isinstance(spec, GemmSpec):
                return []

            def faulty(name):
                return Candidate(name, "", lambda: FAULTS[name][0](lambda loop: self.generic(loop, setting), spec))

            return [*map(faulty, names), *([] if alone else real(self, spec, setting)[:2])]

        monkeypatch.setattr(backend_class, "candidates", candidates)

    return offer


@pytest.mark.parametrize("fault", [name for name in FAULTS if name != "fragile"])
def test_a_faulty_tactic_is_passed_over_for_a_sound_one(fault, inject, build, monkeypatch, caplog):
    if fault == "hanging":
        monkeypatch.setenv("TACTICA_TACTIC_TIMEOUT", "4")
    inject(fault)
    report = build()
    (line,) = (line for line in report.passed_over if line.tactic == fault)
    assert re.search(FAULTS[fault][1], line)
    assert "dense" in line
    assert line in caplog.text
    assert not {fault, "generic"} & set(report.tactics)


def test_a_tactic_that_is_right_only_where_it_was_timed_is_passed_over(inject, build):
    inject("fragile", alone=True)
    for _ in range(2):  # The timing cache must not vouch for it either.
        report = build()
        assert re.search(FAULTS["fragile"][1], report.passed_over[0])
        assert report.tactics == {"generic": 1}


def test_the_generic_kernel_serves_when_every_tactic_fails(inject, build):
    inject("uncompiled", "crashing", "wrong", alone=True)
    report = build()
    assert len(report.passed_over) == 3
    assert report.tactics == {"generic": 1}
    assert any(line.cause is Cause.GENERIC_KERNEL for line in report.fallbacks)


def test_the_generic_kernel_serves_when_no_tactic_can_be_listed(backend_class, monkeypatch, build):
    monkeypatch.setattr(backend_class, "candidates", lambda self, spec, setting: 1 // 0)
    report = build()
    assert "ZeroDivisionError" in report.passed_over[0]
    assert report.tactics == {"generic": 1}
    assert any(line.cause is Cause.GENERIC_KERNEL for line in report.fallbacks)


def test_an_untimed_build_passes_over_what_does_not_compile(inject, build):
    inject("unrendered", "uncompiled")
    report = build(effort=0)
    assert (len(report.passed_over), report.timed) == (2, 0)


@pytest.fixture
def in_the_tuner(tmp_path, monkeypatch):
    """Has the tuner's child run some code as it starts."""

    def arrange(code):
        folder = tmp_path / "site"
        folder.mkdir()
        guarded = f"import sys\nif 'tactica.autotune.trials' in sys.orig_argv:\n    exec({code!r})\n"
        (folder / "sitecustomize.py").write_text(guarded)
        monkeypatch.syspath_prepend(folder)

    return arrange


@pytest.mark.parametrize("reading", ["raise TimerError('no clock')", "return 0.0", "return float('nan')"])
def test_tuning_takes_the_hosts_clock_when_event_timing_is_broken(reading, in_the_tuner, inject, build, device):
    in_the_tuner(
        "from tactica.runtime.device import TimerError\n"
        "from tactica.runtime.discovery import open_device\n"
        f"def broken(self, work):\n    work()\n    {reading}\n"
        f"type(open_device({device!r}).queue()).event_time = broken\n"
    )
    inject("wrong")
    report = build()
    assert any("Event timing is broken" in line for line in report.fallbacks)
    assert report.timed >= 2
    assert not {"wrong", "generic"} & set(report.tactics)


def test_bench_takes_the_hosts_clock_when_event_timing_is_broken(cli, device, tmp_path, monkeypatch):
    def broken(self, work):
        raise TimerError("no clock")

    monkeypatch.setattr(type(open_device(device).queue()), "event_time", broken)
    onnx.save(DENSE, path := tmp_path / "dense.onnx")
    rates = "--profile", "--peak-tflops", 1, "--peak-bandwidth", 1
    done = cli(
        "bench", path, "--shape", "x:8x32", "--effort", 0, "--iterations", 3, "--device", device, "--json", *rates
    )
    assert done.status == 0
    assert "Event timing is broken (no clock)" in done.err
    result = json.loads(done.out)
    assert result["latency_ms"]["min"] > 0
    assert result["steps"][0]["ms"] > 0


@pytest.mark.parametrize("how", ["it dies", "no interpreter"])
def test_tactics_are_picked_untimed_when_the_tuner_cannot_start(how, in_the_tuner, build, monkeypatch, tmp_path):
    if how == "it dies":
        in_the_tuner("import os; os._exit(3)")
    else:
        monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    report = build()
    assert any(line.cause is Cause.UNTUNED for line in report.fallbacks)
    assert report.timed == 0


def break_generic_loops(backend_class, monkeypatch, operations):
    """Those that have all of the operations."""
    real = backend_class.generic

    def generic(self, spec, setting):
        rendered = real(self, spec, setting)
        has = {node.op for node in scalars.walk(*spec.store.roots())} if isinstance(spec, LoopSpec) else set()
        return starting_with("this is not C;", rendered) if has >= operations else rendered

    monkeypatch.setattr(backend_class, "generic", generic)


WAVES = model('(float[N] x) => (float[N] y) { ["first"] s = Sin(x)  y = Cos(s) }')


def test_a_fused_kernel_that_does_not_compile_is_split(backend_class, monkeypatch, device):
    break_generic_loops(backend_class, monkeypatch, {"sin", "cos"})
    engine = tactica.build(WAVES, device=device, effort=0)
    assert_close(engine.run({"x": noise(9)}), reference(WAVES, {"x": noise(9)}))
    assert engine.report.steps == {"loop": 2}
    assert any(line.cause is Cause.UNFUSED for line in engine.report.fallbacks)


def test_a_kernel_that_never_compiles_is_an_error_that_names_its_node(backend_class, monkeypatch, device):
    break_generic_loops(backend_class, monkeypatch, {"sin"})
    with pytest.raises(tactica.DeviceError, match=r"'first' does not compile"):
        tactica.build(WAVES, device=device, effort=0)


def refusing(count, device, monkeypatch):
    """A context whose device refuses the first calls that it is to prepare."""
    context = tactica.build(DENSE, PROFILES, device, "fp32", effort=0).context()
    queue, refusals = context._session.executor.queue, [Unsupported("no way")] * count

    def prepare(*arguments):
        if refusals:
            raise refusals.pop()
        return type(queue).prepare(queue, *arguments)

    monkeypatch.setattr(queue, "prepare", prepare)
    return context


def test_a_tactic_that_is_refused_at_a_shape_gives_way_to_the_next(device, monkeypatch, caplog):
    inputs = {"x": noise(OPT_ROWS, 32)}
    assert_close(refusing(1, device, monkeypatch).run(inputs), reference(DENSE, inputs), 1e-5)
    assert "cannot run 'dense' at this shape: no way. The next tactic is taken." in caplog.text


def test_a_step_with_no_tactic_left_is_an_error_that_names_its_node(device, monkeypatch):
    with pytest.raises(tactica.DeviceError, match=r"generic cannot run 'dense' at this shape: no way.* 12,288 bytes"):
        refusing(100, device, monkeypatch).run({"x": noise(OPT_ROWS, 32)})


def test_a_second_build_times_nothing(build):
    cold, warm = build(), build()
    assert (cold.from_cache, warm.timed) == (0, 0)
    assert warm.from_cache > 0
    assert warm.tactics == cold.tactics


def test_the_timing_cache_decides_between_sound_tactics(backend_class, monkeypatch, build, tmp_path):
    def candidates(self, spec, setting):
        return [Candidate(name, "", lambda: self.generic(spec.generic, setting)) for name in ("one", "other")]

    monkeypatch.setattr(backend_class, "candidates", candidates)
    assert build().timed == 2
    document = json.loads((tmp_path / "timings").read_text())
    for winner in ("other", "one"):
        document["times"] = {problem: {"one": 2.0, "other": 2.0, winner: 1.0} for problem in document["times"]}
        (tmp_path / "timings").write_text(json.dumps(document))
        assert build().tactics == {winner: 1}


@pytest.mark.parametrize(
    ("zero", "change", "is_sound"),
    [
        (np.int8(0), lambda x: x + 1e-2, True),
        (np.int8(0), lambda x: x + 3, False),
        (np.zeros((), ml_dtypes.float8_e4m3fn), lambda x: x * 1.004, True),
        (np.zeros((), ml_dtypes.float8_e4m3fn), lambda x: x * 1.3, False),
    ],
)
def test_a_quantized_result_may_round_the_other_way_and_no_more(
    zero, change, is_sound, backend_class, device, tmp_path, monkeypatch
):
    def candidates(self, spec, setting):
        if not isinstance(spec, GemmSpec):
            return []
        (total,) = (node for node in scalars.walk(spec.generic.store.value) if node.op == "reduce")
        value = Rewriter(replace={total: change(total)}).scalar(spec.generic.store.value)
        return [Candidate("changed", "", lambda: self.generic(storing(spec, value=value), setting))]

    monkeypatch.setattr(backend_class, "candidates", candidates)
    kind = "int8" if zero.dtype == np.int8 else "float8e4m3fn"
    text = f"(float[64,32] x) => ({kind}[64,48] y) {{ p = MatMul(x, w)  y = QuantizeLinear(p, scale, zero) }}"
    made = model(text, {"w": noise(32, 48), "scale": np.float32(0.1), "zero": zero}, opset=21)
    report = tactica.build(made, device=device, precision="fp32", effort=1, timing_cache=tmp_path / "timings").report
    assert report.tactics == {"changed" if is_sound else "generic": 1}
