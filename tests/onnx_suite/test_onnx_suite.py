"""ONNX's own backend suite, run by its own runner through `tactica.backend`.

Most of the time goes to the C compiler. So unless CC is set, the tests that only repeat another with its operator
expanded into a function body run their loops in NumPy, which is the other way that the CPU has.
"""

import os
import re
import unittest
import warnings

import ml_dtypes
import numpy as np
import onnx.backend.test
import pytest
from known_failures import AGAINST_THEIR_OWN_GRAPH, FAILURES, GPU_FAILURES

import tactica.backend


class Suite(onnx.backend.test.BackendTest):
    @classmethod
    def assert_similar_outputs(cls, ref_outputs, outputs, *arguments, **options):
        """NumPy 1 cannot compare floats of one byte, so they are widened once their types are seen to agree."""
        if len(ref_outputs) == len(outputs):
            ref_outputs, outputs = list(ref_outputs), list(outputs)
            for at, pair in enumerate(zip(ref_outputs, outputs, strict=True)):
                names = {str(getattr(value, "dtype", None)) for value in pair}
                if len(names) == 1 and re.match(r"float[468]_", names.pop()):
                    ref_outputs[at], outputs[at] = (value.astype(np.float32) for value in pair)
        super().assert_similar_outputs(ref_outputs, outputs, *arguments, **options)


with warnings.catch_warnings():  # ONNX computes the expected results here, overflows and all.
    warnings.simplefilter("ignore")
    TESTS = dict(vars(Suite(tactica.backend, __name__).tests))
    NARROW_CASTS_WRAP = bool(np.float32([-9]).astype(ml_dtypes.int4)[0])
NAMES = sorted(name.removesuffix("_cpu") for name in TESTS if name.endswith("_cpu"))


@pytest.mark.parametrize("name", NAMES)
def test_onnx(name, device, request, tmp_path_factory, monkeypatch):
    if reason := (FAILURES if device == "cpu" else FAILURES | GPU_FAILURES).get(name):
        request.applymarker(pytest.mark.xfail(reason=reason))
    if re.match(r"test_cast(like)?_FLOAT(16)?_to_U?INT[24]", name) and NARROW_CASTS_WRAP:
        reason = "The input is out of range, which is undefined, and this ml_dtypes makes the suite expect it to wrap."
        request.applymarker(pytest.mark.xfail(reason=reason))
    monkeypatch.setenv("ONNX_MODELS", str(tmp_path_factory.getbasetemp() / "onnx_models"))
    if "_expanded" in name and device == "cpu" and "CC" not in os.environ:
        monkeypatch.setenv("CC", "false")
    try:
        TESTS[f"{name}_{device.partition(':')[0]}"](None)
    except unittest.SkipTest as skip:
        pytest.fail(f"a skip counts as a failure: {skip}")


def test_the_listed_failures_leave_at_least_99_2_percent():
    """Of the tests whose own graph gives what they expect."""
    possible = set(NAMES) - AGAINST_THEIR_OWN_GRAPH.keys()
    assert len((FAILURES | GPU_FAILURES).keys() & possible) <= 0.008 * len(possible)
