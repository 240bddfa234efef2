"""Work grows in proportion to size. It is counted from the plan, and not timed."""

import pytest
from optimizing import CARD, ops, optimized
from support import check, model, noise

import tactica
from tactica.backends import specs
from tactica.backends.cpu import backend
from tactica.backends.cuda.schedules import schedules
from tactica.backends.cuda.target import Target
from tactica.backends.describe import describe
from tactica.compiler import pipeline
from tactica.engine import plans_of
from tactica.ir import sizes
from tactica.ir.values import Values

AXES = {"first": [0], "second": [1], "last": [-1], "both": [-2, -1]}
GRAPHS = {
    "one row": ("1,N", "y = Softmax(x)"),
    "one column": ("N,1", "y = LogSoftmax<axis=0>(x)"),
    "a whole tensor": ("N,3", "m = ReduceMean(x, both) y = Sub(x, m)"),
    "rows and the whole": ("N,20", "s = Softmax(x) m = ReduceMax(x, both) y = Mul(s, m)"),
    "rows and planes": ("2,N,20", "a = ReduceMax(x, last) b = ReduceMean(x, both) c = Sub(x, a) y = Mul(c, b)"),
    "in a reduction's reader": (
        "2,N,20",
        "a = ReduceMax(x, last) e = Gather<axis=2>(x, first) b = ReduceSum(e, second) y = Mul(a, b)",
    ),
    "in a reduction": (
        "2,N,20",
        "e = Gather<axis=2>(x, first) b = ReduceSum(e, second) c = Mul(x, b) y = ReduceMax(c, last)",
    ),
}


class Seen(Exception):
    pass


def work_of(engine):
    (plan,) = plans_of(engine).planned.plans
    return sum(launch.tasks * launch.work for launch in plan.launches())


def graph(name, length):
    dims, body = GRAPHS[name]
    return model(f"(float[{dims.replace('N', str(length))}] x) => (y) {{ {body} }}", AXES)


@pytest.mark.parametrize("has_compiler", [True, False])
@pytest.mark.parametrize("name", GRAPHS)
def test_ten_times_the_length_is_ten_times_the_work_on_the_cpu(name, has_compiler, monkeypatch):
    if not has_compiler:
        monkeypatch.setattr(backend, "find_compiler", lambda: None)

    less, more = (work_of(tactica.build(graph(name, length), device="cpu")) for length in (100, 1000))
    assert 5 < more / less < 11


@pytest.mark.parametrize("name", GRAPHS)
def test_the_values_hold(name, device):
    shape = [int(extent) for extent in GRAPHS[name][0].replace("N", "50").split(",")]
    check(graph(name, 50), {"x": noise(*shape)}, device=device)


@pytest.mark.parametrize("name", GRAPHS)
def test_a_thread_group_shares_each_reduction_among_all_elements_that_use_it(name):
    for op in ops(optimized(graph(name, 1000), **CARD)):
        spec = describe(op, Values({})).spec
        rows = frozenset(specs.rows_and_across(spec)[0])
        for reduction in specs.outer_reductions(*spec.roots()):
            assert all(sizes.free(row) <= reduction.free for row in rows)


def test_a_row_that_is_short_only_at_opt_gets_a_thread_group(monkeypatch):
    def stop(selector, jobs):
        raise Seen(list(schedules(jobs[0].spec, target, selector.options)))

    target = Target.named("sm_90")
    monkeypatch.setattr(pipeline.Selector, "select", stop)
    with pytest.raises(Seen) as seen:
        tactica.build(graph("one row", "N"), [{"x": ((1, 1), (1, 8), (1, 4096))}], "cpu")
    assert {schedule.by_rows for schedule in seen.value.args[0]} == {True}


@pytest.mark.parametrize("is_strided", [False, True])
def test_col2im_visits_only_the_blocks_that_cover_a_pixel(is_strided):
    def work(size):
        blocks, strides = (3, [1, size]) if is_strided else (1, [1, 1])
        made = model(
            f"(float[1,{size},{blocks}] x) => (y) {{ y = Col2Im<strides={strides}>(x, image, block) }}",
            {"image": [1, size * blocks], "block": [1, size]},
        )
        return work_of(check(made, {"x": noise(1, size, blocks)}))

    assert work(200) / work(20) < 11


def test_nms_does_not_search_all_classes_for_each_box_that_it_keeps():
    made = model("(float[1,6,4] b, float[1,500,6] s) => (y) { y = NonMaxSuppression(b, s, most) }", {"most": [3]})
    bodies = [body for op in optimized(made).ops for body in op.bodies()]
    assert bodies and not any(body.reduces for body in bodies)


@pytest.mark.parametrize("attributes", ["group=1", "group=2, strides=[2,1], pads=[1,0,2,3], output_padding=[1,0]"])
def test_a_transposed_convolution_by_a_long_kernel_multiplies_no_padding(attributes, device):
    def flops(taps):
        made = model(
            f"(float[n,4,2,3] x) => (y) {{ y = ConvTranspose<{attributes}>(x, w, b) }}",
            {"w": noise(4, 3, 5, taps), "b": noise(3 * int(attributes[6]))},
        )
        runs, profile = ({"x": noise(n, 4, 2, 3)} for n in (1, 2)), {"x": [(n, 4, 2, 3) for n in (1, 1, 2)]}
        (plan,) = plans_of(check(made, *runs, device=device, profiles=[profile])).planned.plans
        return sum(sizes.hi(step.flops) for step in plan.steps())

    assert flops(300) == 10 * flops(30) > 0
