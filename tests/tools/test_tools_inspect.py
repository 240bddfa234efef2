import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper
from support import model, noise

import tactica
from tactica import tools
from tactica.backends.cpu.backend import CpuBackend
from tactica.runtime import engine_file
from tactica.runtime.cpu import _CpuQueue

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><!-- {{data}} \u2028"
PROFILE = {"x": ((1, 64), (32, 64), (64, 64))}


def network(first="fc"):
    made = model(
        """(float[batch,64] x) => (float[batch,64] y) {
        a = MatMul(x, w)  b = Add(a, bias)  c = Relu(b)  s = Shape(c)  v = Reshape(c, s)  y = Softmax(v) }""",
        {"w": noise(64, 64), "bias": noise(64)},
    )
    for node, name in zip(made.graph.node, (first, "bias", "relu", "shape", "view", "softmax"), strict=True):
        node.name = name
    return made


def test_describes_a_model(cli, tmp_path):
    onnx.save(network(), path := tmp_path / "m.onnx")
    found = json.loads(cli("inspect", path, "--json").out)
    assert (found["kind"], found["opsets"], found["weight_bytes"]) == ("model", {"ai.onnx": 18}, 4 * 65 * 64)
    assert found["operators"]["MatMul"] == 1
    assert found["weights"][0] == {"name": "w", "dtype": "float32", "shape": [64, 64], "bytes": 4 * 64 * 64}
    assert found["nodes"][2]["outputs"] == [{"name": "c", "dtype": "float32", "shape": ["batch", 64]}]
    assert "softmax" in cli("inspect", path, "--all").out


@pytest.mark.parametrize("code", sorted(set(helper.get_all_tensor_dtypes()) - {onnx.TensorProto.STRING}))
def test_a_weight_counts_the_bytes_that_the_file_holds(code):
    made = model(
        "(float[2] x) => (float[2] y) { y = Relu(x) }", {"w": np.ones(9, helper.tensor_dtype_to_np_dtype(code))}
    )
    assert tools.inspect(made).weight_bytes == len(made.graph.initializer[0].raw_data)


def test_describes_a_model_that_cannot_be_built():
    made = model("(float[n] x) => (float[n] y) { a = Relu(x)  y = org.Swirl(a) }", imports=', "org" : 1')
    found = tools.inspect(made)
    assert found.unknown_operators == ["org::Swirl"]
    assert found.nodes[1].inputs[0].shape == ("n",)
    assert "MatMul" in tools.inspect(model("(float[2,3] a) => (float[2] y) { y = MatMul(a, a) }")).notes[0]


def test_describes_an_engines_steps_and_the_tactics_that_lost(cli, tmp_path, monkeypatch, device):
    def twice(*arguments, own=CpuBackend.candidates):  # The CPU has one fast tactic for each step.
        return [replace(one, settings=one.settings + suffix) for one in own(*arguments) for suffix in ("", " again")]

    monkeypatch.setattr(CpuBackend, "candidates", twice)
    tactica.build(network(), [PROFILE], device, "fp32", effort=2).save(path := tmp_path / "m.engine")
    found = json.loads(cli("inspect", path, "--json", "--measure", "--device", device).out)
    (target,) = found["targets"]
    (plan,) = target["plans"]
    product, last = plan["steps"][0], plan["steps"][-1]
    assert found["profiles"][0]["shapes"]["x"][1] == plan["shapes"]["x"] == [32, 64]
    assert (product["kind"], product["precision"], product["flops"]) == ("matmul", "fp32", 2 * 32 * 64 * 64)
    assert {"fc", "bias", "relu"} <= set(product["nodes"])
    assert product["beaten"] and product["tactic"] not in [one["tactic"] for one in product["beaten"]]
    assert min(product["tuned_ms"], product["ms"], last["ms"]) > 0
    assert (last["after"], last["output_bytes"]) == ([len(plan["steps"]) - 2], 4 * 32 * 64)
    assert plan["times_from"].startswith(f"a run on {device}")
    assert plan["weight_bytes"] >= 4 * 64 * 64
    assert product["beaten"][0]["tactic"] in cli("inspect", path, "--device", device).out


@pytest.mark.parametrize(("tf32", "shown"), [(True, "TF32 allowed"), (False, "TF32 off")])
def test_says_whether_an_engine_may_use_tf32(cli, tmp_path, tf32, shown):
    tactica.build(network(), [PROFILE], "cpu", "fp16", tf32=tf32).save(path := tmp_path / "m.engine")
    assert f"precision fp16, {shown}," in cli("inspect", path).out


def test_a_files_code_runs_only_when_timing_is_asked_for(cli, tmp_path, monkeypatch):
    engine = tactica.build(network(), [PROFILE], "cpu")
    engine.save(path := tmp_path / "m.engine")
    np.save(tmp_path / "x.npy", noise(32, 64))
    assert "from a run on cpu" in cli("inspect", path, "--input", tmp_path / "x.npy").out
    monkeypatch.setattr(_CpuQueue, "prepare", None)
    for view in (tools.inspect(path), tools.inspect(engine.to_bytes()), tools.inspect(engine, measure=False)):
        (plan,) = view.targets[0].plans
        assert (plan.times_from, plan.steps[0].ms, plan.steps[0].name, view.notes) == (None, None, "fc", [])
    assert "--measure" in cli("inspect", path).out
    assert cli("inspect", path, "--html").status == 0


def test_plans_for_other_machines_and_versions_are_shown(tmp_path):
    contents = engine_file.read(tactica.build(network(), [PROFILE], "cpu").to_bytes())
    (own,) = contents.targets
    contents.targets = [own | {"architecture": "sm_12"}, own | {"format": 0}]
    engine_file.write(tmp_path / "m.engine", contents)
    found = tools.inspect(tmp_path / "m.engine", measure=True)
    assert [len(target.plans) for target in found.targets] == [1, 0]
    assert "another version" in found.notes[-1]


@pytest.mark.parametrize(
    ("damage", "cause"), [({"options": {}}, "its settings cannot be read"), ({"graph": b"\xff"}, "its graph cannot be")]
)
@pytest.mark.parametrize("more", [(), ("--input", "x.npy")])
def test_an_engine_that_cannot_be_read_gets_one_message(cli, tmp_path, monkeypatch, damage, cause, more):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", noise(1, 64))
    contents = engine_file.read(tactica.build(network(), [PROFILE], "cpu").to_bytes())
    engine_file.write("m.engine", replace(contents, **damage))
    done = cli("inspect", "m.engine", *more)
    assert done.status == 1 and f"the engine is damaged: {cause}" in done.err


def test_a_plan_that_cannot_be_read_is_noted(tmp_path):
    contents = engine_file.read(tactica.build(network(), [PROFILE], "cpu").to_bytes())
    contents.targets[0]["plans"] = {}
    engine_file.write(tmp_path / "m.engine", contents)
    found = tools.inspect(tmp_path / "m.engine")
    assert not found.targets[0].plans and "cannot be read" in found.notes[-1]


def test_steps_in_loops_and_of_unknown_size_are_listed():
    made = model("""(float[4] x, int64 n) => (int64[1,?] z) {
        y = Loop<body = b (int64 i, bool go, float[4] v) => (bool more, float[4] next) {
            more = Identity(go)  next = Tanh(v) }>(n, , x)
        z = NonZero(y) }""")
    (plan,) = tools.inspect(tactica.build(made, device="cpu"), inputs={"n": np.array(3)}).targets[0].plans
    assert next(step for step in plan.steps if "Tanh" in step.name).when == "every run, in a loop"
    assert plan.steps[plan.results["z"][-1]].output_bytes is None


def test_the_page_replaces_no_model(cli, tmp_path):
    for name in ("a.onnx", "b.onnx"):
        onnx.save(network(), tmp_path / name)
    assert cli("inspect", tmp_path / "a.onnx", "--html", tmp_path / "b.onnx").status == 1
    with pytest.raises(tactica.Error, match="would be lost"):
        tools.inspect(tmp_path / "a.onnx", tmp_path / "a.onnx")
    assert cli("inspect", "--html", tmp_path / "a.onnx").status == 0
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.onnx", "a.onnx.html", "b.onnx"]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium on PATH")
    with playwright.sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])
        yield launched
        launched.close()


@pytest.fixture
def open_page(browser, tmp_path):
    """Afterwards the page must have raised no error, and asked for nothing but itself."""
    context = browser.new_context(offline=True)
    context.set_default_timeout(200_000)
    page, faults, requests, path = context.new_page(), [], [], tmp_path / "page.html"
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def opened(source):
        tools.inspect(source, path)
        page.goto(path.as_uri())
        return page

    yield opened
    context.close()
    assert (faults, requests) == ([], [path.as_uri()])


def test_the_page_shows_steps_by_time_and_keeps_names_as_text(open_page):
    page = open_page(tactica.build(network(MARKUP), [PROFILE], "cpu"))
    assert page.inner_text("#measure") == "Colour: time"
    assert len({band.get_attribute("fill") for band in page.locator(".node .band").all()}) > 1
    page.locator(".box", has_text="Relu").click()
    assert MARKUP in page.text_content("#details")
    assert " \u00d7 " in page.locator(".chosen").text_content()
    assert "of the whole" in page.inner_text("#details")
    assert (page.locator("img").count(), page.title()) == (0, "engine \u00b7 tactica")
    page.fill("#search", "SOFTMAX")
    page.locator("#list button").first.click()
    assert "softmax (Softmax)" in page.inner_text("#details")
    page.fill("#search", "shape shape")
    assert "costs no step" in page.inner_text("#list")


def test_the_page_draws_and_searches_2400_nodes(open_page):
    nodes, last = [helper.make_node("Neg", ["x"], ["mask"], "mask")], "x"
    for at in range(600):
        names = [f"{part}_{at}" for part in ("left", "right", "masked", "joined")]
        wiring = (("Relu", [last]), ("Abs", [last]), ("Add", [names[0], "mask"]), ("Sum", [*names[1:3], last]))
        nodes += [helper.make_node(op, read, [name], name) for (op, read), name in zip(wiring, names, strict=True)]
        last = names[-1]
    made = model("(float[4] x) => (float[4] joined_599) { }")
    made.graph.node.extend(nodes)
    page = open_page(made)
    frames = page.locator(".frame").evaluate_all("all => all.map(one => one.getBoundingClientRect().toJSON())")
    left, top, right, bottom = (
        np.array([frame[side] for frame in frames]) for side in ("left", "top", "right", "bottom")
    )
    overlaps = (left[:, None] < right) & (left < right[:, None]) & (top[:, None] < bottom) & (top < bottom[:, None])
    assert overlaps.sum() == len(frames) == 2403
    page.fill("#search", "masked_555")
    page.press("#search", "Enter")
    chosen, window = page.locator(".chosen").bounding_box(), page.locator("#canvas").bounding_box()
    assert "masked_555" in page.locator(".chosen").text_content()
    assert window["y"] < chosen["y"] < window["y"] + window["height"]
    assert page.locator(".edge.lit").count() == 3
