import numpy as np
import pytest
from support import model, noise

import tactica

MADE = model("""(float[batch, n] a_0, float[batch, n] a_1, float[batch, 3] b) => (float[batch, ?] y) {
    y = Concat <axis = 1> (a_0, a_1, b) }""")


def built(profile):
    return tactica.build(MADE, profile, "cpu", effort=0)


def test_a_name_counts_before_a_pattern_and_a_pattern_before_a_dim():
    wide, narrow = ((1, 0), (2, 4), (8, 64)), ((1, 1), (2, 2), (8, 3))
    (profile,) = built({"a_1": narrow, "a_*": wide, "batch": (1, 2, 9)}).profiles
    assert profile.shapes == {"a_0": wide, "a_1": narrow, "b": ((1, 3), (2, 3), (9, 3))}


def test_a_dim_is_limited_alone_and_may_be_empty_on_the_same_plan(caplog):
    engine = tactica.load(built({"n": (0, 4, 6)}).to_bytes(), "cpu")
    for batch, count in [(300, 6), (2, 0)]:
        parts = {"a_0": noise(batch, count), "a_1": noise(batch, count, seed=1), "b": noise(batch, 3)}
        np.testing.assert_array_equal(engine.run(parts)["y"], np.concatenate(list(parts.values()), 1))
    assert "Compiling" not in caplog.text
    with pytest.raises(
        tactica.ShapeError, match="'a_0' is 1x7, outside the profile: on axis 1, 7 is above the max of 6"
    ):
        engine.run({"a_0": noise(1, 7), "a_1": noise(1, 7), "b": noise(1, 3)})


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ({"m": 4}, "names 'm', which is not an input.*Its dims are named 'batch', 'n'"),
        ({"c*": [(1, 1)] * 3}, "names 'c\\*'"),
        ({"n": (4, 2, 8)}, "dim 'n' has min 4, opt 2 and max 8"),
        ({"n": "8"}, "must be \\(min, opt, max\\) or a max alone"),
        ({"a_*": [(1,)] * 3}, "input 'a_0' has 1 dims"),
    ],
)
def test_wrong_keys_and_ranges_name_the_cause(profile, message):
    with pytest.raises(tactica.ShapeError, match=message):
        built(profile)
