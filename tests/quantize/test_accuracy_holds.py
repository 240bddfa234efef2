"""An eight-bit engine holds to fp32, with as few layers in 16 bits as that takes."""

import numpy as np
import pytest
from support import assert_close, model, noise, reference

import tactica
from tactica.compiler.pipeline import Pipeline

X = noise(32, 64)
A, B = noise(64, 64, seed=1) / 8, noise(64, 64, seed=2) / 8
TWO_LAYERS = "(float[N,64] x) => (float[N,64] y) { [first] h = MatMul(x, a) [second] y = MatMul(h, b) }"


def two_layers(a=A, b=B):
    return model(TWO_LAYERS, {"a": a, "b": b})


def int8(made, calibration, **options):
    return tactica.build(
        made, **{"device": "cpu", "precision": "int8", "effort": 0, **options}, calibration=calibration
    )


def holds(engine, made, x, tolerance=0.1):
    assert_close(engine.run({"x": x}), reference(made, {"x": x}), tolerance)


def chain(tail="y = Identity(h6)", result="float[N,64] y"):
    """Six layers. A huge row is added before the fourth and cut off after it, so no range suits its input."""
    nodes = "".join(f"[layer{n}] h{n} = MatMul(h{n - 1}, w{n}) " for n in range(1, 7)).replace("h0", "x")
    nodes = nodes.replace(
        "[layer4] h4 = MatMul(h3, w4)",
        "wide = Concat<axis=0>(spike, h3) [layer4] all = MatMul(wide, w4) h4 = Slice(all, one, end)",
    )
    weights = {f"w{n}": noise(64, 64, seed=n) / 8 for n in range(1, 7)}
    weights |= {"spike": np.full((1, 64), 500, np.float32), "one": np.int64([1]), "end": np.int64([2**40])}
    return model(f"(float[N,64] x) => ({result}) {{ {nodes} {tail} }}", weights)


def test_only_the_harmful_layer_stays_in_16_bits_and_three_builds_find_it(device, monkeypatch):
    builds, plan = [], Pipeline.plan
    monkeypatch.setattr(Pipeline, "plan", lambda *arguments: builds.append(1) or plan(*arguments))
    engine = int8(chain(), [X], device=device)
    report = engine.report.calibration
    assert (report.kept_in_16_bits, len(builds)) == (["layer4"], 3)
    assert report.eight_bit_share == pytest.approx(5 / 6, abs=0.01)
    assert report.harm["wide"] > 0.5 > 0.03 > report.harm["h1"] > 0
    assert any("16 bits are kept for 1 of 6 layers" in line for line in engine.report.fallbacks)
    holds(engine, chain(), noise(32, 64, seed=9))


def test_the_choice_is_kept_in_the_cache_and_for_another_device(tmp_path):
    engine = int8(chain(), tactica.Calibration([X], cache=tmp_path / "cache"))
    assert int8(chain(), tactica.Calibration(cache=tmp_path / "cache")).to_bytes() == engine.to_bytes()
    contents = engine._stored()
    contents.targets.clear()
    tactica.runtime.engine_file.write(tmp_path / "no plan", contents)
    assert_close(tactica.load(tmp_path / "no plan", "cpu").run({"x": X}), engine.run({"x": X}), 0)


def test_labels_are_judged_by_the_scores_behind_them():
    report = int8(chain("y = ArgMax<axis=1>(h6)", "int64[N,1] y"), [X]).report.calibration
    assert (report.kept_in_16_bits, list(report.relative_error)) == (["layer4"], ["h6"])


def test_random_nodes_do_not_count_as_error():
    made = chain("r = RandomNormalLike(h6) y = Add(h6, r)")
    assert int8(made, [X]).report.calibration.kept_in_16_bits == ["layer4"]


@pytest.mark.parametrize("limit", [0.1, 0.85])
def test_an_error_of_scale_alone_is_seen(limit):
    x = np.sign(X)
    engine = int8(two_layers(), tactica.Calibration([x], ranges={"x": limit}))
    assert engine.report.calibration.kept_in_16_bits == ["first"]
    holds(engine, two_layers(), x, 0.03)


def test_the_quietest_sample_is_compared_wherever_it_comes():
    engine = int8(two_layers(), (X / 100 if number == 21 else X for number in range(40)))
    holds(engine, two_layers(), X / 100)


def test_samples_outside_the_profile_are_compared_too():
    engine = int8(chain(), [X], profiles={"x": ((1, 64), (2, 64), (4, 64))})
    assert engine.report.calibration.kept_in_16_bits == ["layer4"]


def test_more_layers_are_kept_if_the_engine_errs_more_than_the_search_did(monkeypatch):
    run = tactica.Engine.run

    def with_a_bias(engine, inputs):
        results = run(engine, inputs)
        return {"y": results["y"] * np.float32(1.098)} if engine.precision == "int8" else results

    monkeypatch.setattr(tactica.Engine, "run", with_a_bias)
    report = int8(chain(), [X]).report.calibration
    assert len(report.kept_in_16_bits) > 1 and report.relative_error["y"] <= 0.1


def test_a_bound_that_16_bits_cannot_keep_fails_with_the_figures():
    with pytest.raises(tactica.Error, match=r"no layer in int8, 'y' has a relative error of 0\.000\d+ \(cosine"):
        int8(two_layers(), tactica.Calibration([X], max_error=1e-5), simulate="sm_90")


@pytest.mark.parametrize(
    ("nodes", "shape", "weight"),
    [
        ("n = Mul(x, gain) y = MatMul(n, w)", (8, 16, 64), (64, 32)),
        ("n = Mul(x, gain) y = Gemm<transB=1>(n, w)", (128, 64), (32, 64)),
        ("n = Mul(x, gain) c = Conv(n, w) y = Add(c, n)", (8, 64, 4, 4), (64, 64, 1, 1)),
        ("n = Mul(x, gain) p = MaxPool<kernel_shape=[2,2]>(n) y = Conv(p, w)", (8, 64, 4, 4), (16, 64, 1, 1)),
    ],
)
def test_outlier_channels_are_smoothed_and_stay_in_eight_bits(device, tmp_path, nodes, shape, weight):
    gain, w = np.ones(64, np.float32), noise(*weight) / 8
    gain[[5, 40]] = 60, -45
    np.moveaxis(w, int("MatMul" not in nodes), 0)[[5, 40]] /= 50
    dims = ",".join("?" * len(shape))
    weights = {"gain": gain.reshape(64, 1, 1) if "Conv" in nodes else gain, "w": w}
    made, x = model(f"(float[{dims}] x) => (float[{dims}] y) {{ {nodes} }}", weights), noise(*shape)
    where = {"simulate": "sm_90"} if device == "cpu" else {"device": device}
    engine = int8(made, tactica.Calibration([x], cache=tmp_path / "cache"), **where)
    assert engine.report.calibration.eight_bit_share == 1
    assert not any("in floats" in line for line in engine.report.fallbacks)
    assert "[channel 40]" in (tmp_path / "cache").read_text()
    holds(engine, made, noise(*shape, seed=1), 0.04)
    from_cache = int8(made, tactica.Calibration(cache=tmp_path / "cache"), **where)
    assert from_cache._options == engine._options


@pytest.mark.parametrize("lowest", [0, -0.17])
def test_a_one_sided_activation_uses_all_the_levels(device, lowest):
    made = model("(float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", {"w": np.eye(64, dtype=np.float32)})
    x = np.maximum(X, np.float32(lowest))
    where = {"simulate": "sm_90"} if device == "cpu" else {"device": device}
    engine = int8(made, [x], **where)
    assert not any("in floats" in line for line in engine.report.fallbacks)
    assert abs(engine.run({"x": x})["y"] - x).max() < x.max() / 230 / 2
    assert int8(made, tactica.Calibration(cache=engine.report.calibration.cache), **where)._options == engine._options


@pytest.mark.parametrize(
    ("precision", "on_a_card", "nodes", "bad"),
    [
        ("int8", False, "y = Conv(x, w)", [np.nan]),
        ("int8", True, "y = Conv(x, w)", [np.nan, np.inf]),
        ("fp8", True, "y = Conv(x, w)", [np.nan, np.inf]),
        ("int8", True, "h = Conv(x, eye) r = Sqrt(h) y = Conv(r, w)", [-1]),
        ("int8", True, "p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) y = Conv(p, w)", [np.inf]),
    ],
)
def test_nan_and_infinity_do_not_become_numbers(device, precision, on_a_card, nodes, bad):
    weights = {"w": noise(16, 16, 1, 1), "eye": np.eye(16, dtype=np.float32)[..., None, None]}
    made, x = model(f"(float[2,16,4,4] x) => (float[2,16,?,?] y) {{ {nodes} }}", weights), abs(noise(2, 16, 4, 4))
    where = {} if not on_a_card else {"simulate": "sm_90"} if device == "cpu" else {"device": device}
    engine = int8(made, tactica.Calibration(ranges=dict.fromkeys("xrp", 4)), precision=precision, **where)
    before, stored = engine.run({"x": x}), engine.to_bytes()
    for value in bad:
        spoiled = x.copy()
        spoiled[0, 3, 0, 0] = value
        got, wanted = engine.run({"x": spoiled})["y"], reference(made, {"x": spoiled})["y"]
        assert not np.isfinite(wanted).all()
        np.testing.assert_array_equal(np.isfinite(got), np.isfinite(wanted))
    assert_close(engine.run({"x": x}), before, 0)
    assert engine.to_bytes() == stored


@pytest.mark.gpu
@pytest.mark.parametrize("disabled", ["", "hopper", "hopper,mma"])
def test_tensor_core_epilogues_notice_nan_and_raise_no_false_alarm(monkeypatch, caplog, disabled):
    """Attention and an fp16 GEMM each store int8, with rows that do not fill their tiles."""
    monkeypatch.setenv("TACTICA_DISABLE", disabled)
    text = """(float[2,37,64] x, float[2,37,64] z) => (float[2,37,64] y) {
        k = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, k)  p = Softmax(s)  a = MatMul(p, x)  b = MatMul(a, w)
        [wide] c = MatMul(z, w)  d = MatMul(c, w)  y = Add(b, d)
    }"""
    made, inputs = model(text, {"w": A}), {"x": noise(2, 37, 64) / 3, "z": noise(2, 37, 64, seed=1)}
    engine = int8(made, tactica.Calibration(ranges={"a": 1.5, "c": 5}), device="cuda", pins={"wide": "fp16"})
    assert engine.report.passed_over == []
    assert_close(engine.run(inputs), reference(made, inputs), 0.03)
    assert "repeated in float32" not in caplog.text
    for name in inputs:
        spoiled = inputs | {name: inputs[name].copy()}
        spoiled[name][1, 36, 5] = np.nan
        np.testing.assert_array_equal(np.isnan(engine.run(spoiled)["y"]), np.isnan(reference(made, spoiled)["y"]))


def test_new_data_comes_before_the_cache_and_replaces_it(tmp_path):
    for scale in 1, 50:
        engine = int8(two_layers(), tactica.Calibration([scale * X], cache=tmp_path / "cache"))
    for one in engine, int8(two_layers(), tactica.Calibration(cache=tmp_path / "cache")):
        assert not one.report.calibration.kept_in_16_bits
        holds(one, two_layers(), 50 * X, 0.03)


def test_a_cache_with_other_tensors_is_neither_used_nor_replaced(tmp_path):
    (cache := tmp_path / "cache").write_text(text := "TRT-8602-EntropyCalibration2\nx: 3c010204\ny: 3c010204\n")
    report = int8(two_layers(), tactica.Calibration([X], cache=cache)).report.calibration
    assert (report.ranges["x"], cache.read_text()) == (pytest.approx(abs(X).max()), text)


@pytest.mark.parametrize("factor", [10, 2, 0.25])
def test_a_cache_for_other_weights_is_refused(factor):
    cache = int8(two_layers(), [X]).report.calibration.cache
    with pytest.raises(tactica.Error, match="calibrated with other weights"):
        int8(two_layers(a=A * factor), tactica.Calibration(cache=cache))
    holds(int8(two_layers(b=B * factor), tactica.Calibration(cache=cache)), two_layers(b=B * factor), X)
