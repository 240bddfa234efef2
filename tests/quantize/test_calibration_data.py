"""Calibration data and caches, as people save them."""

import numpy as np
import pytest
from support import model, noise

import tactica

X = noise(8, 32)
LAYER = model("(float[N,32] x) => (float[N,8] y) { y = MatMul(x, w) }", {"w": noise(32, 8)})


def calibrated(calibration, made=LAYER):
    return tactica.build(made, device="cpu", precision="int8", calibration=calibration).report.calibration


def test_folders_are_read_at_any_depth_and_once(tmp_path, caplog):
    (inner := tmp_path / "night" / "rain").mkdir(parents=True)
    (inner / "back").symlink_to(tmp_path)
    np.save(tmp_path / "a.npy", X)
    np.savez(inner / "b.npz", 2 * X)
    (inner / "._b.npz").write_bytes(b"left by macOS")
    (inner / "c.jpg").touch()
    report = calibrated(tmp_path)
    assert (report.samples, report.ranges) == (2, {"x": pytest.approx(2 * abs(X).max())})
    assert "c.jpg" in caplog.text


@pytest.mark.parametrize("saved", [X.astype("f8"), X.astype(">f4"), X.astype(">f8"), np.asfortranarray(X)])
def test_any_float_type_and_byte_order_gives_the_same_ranges(tmp_path, saved):
    np.save(tmp_path / "a.npy", saved)
    assert calibrated(tmp_path).ranges == calibrated([saved]).ranges == calibrated([X]).ranges


def test_integers_are_converted_only_to_integers_that_hold_them():
    text = "(int32[N] ids) => (float[N,8] y) { x = Gather(table, ids) y = MatMul(x, w) }"
    made = model(text, {"table": X, "w": noise(32, 8)})
    assert calibrated([np.arange(8, dtype=">i8")], made).ranges == calibrated([X]).ranges
    for data, target in (np.int64([2**32]), made), (np.ones((2, 32), np.uint8), LAYER):
        with pytest.raises(tactica.ShapeError, match=f"sample 1 does not suit.*{data.dtype}"):
            calibrated([data], target)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-8-sig"])
def test_a_cache_is_read_in_any_usual_encoding(encoding):
    cache = "TRT-8602-EntropyCalibration2\r\nx: 3c010204\r\n".encode(encoding)
    assert calibrated(tactica.Calibration(cache=cache)).ranges == {"x": pytest.approx(1)}
