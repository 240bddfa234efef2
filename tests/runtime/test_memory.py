"""Placing tensors in the arena."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tactica.runtime import memory


@given(st.lists(st.tuples(st.integers(0, 9000), st.integers(0, 40), st.integers(0, 12)), max_size=40))
def test_tensors_that_live_together_share_no_byte(drawn):
    tensors = [(nbytes, first, first + length) for nbytes, first, length in drawn]
    offsets, total = memory.place(tensors)
    placed = [(at, at + nbytes, first, last) for at, (nbytes, first, last) in zip(offsets, tensors, strict=True)]
    assert all(end <= total and start % 256 == 0 for start, end, _, _ in placed)
    for a, b in itertools.combinations(placed, 2):
        assert min(a[1], b[1]) <= max(a[0], b[0]) or a[3] < b[2] or b[3] < a[2]


def test_the_arena_meets_the_live_peak_where_largest_first_would_not():
    lives = [(2, 0, 4), (1, 1, 2), (3, 2, 3), (1, 3, 4), (1, 4, 7), (1, 5, 6), (4, 6, 7), (1, 7, 8)]
    assert memory.place([(1024 * size, first, last) for size, first, last in lives])[1] == 6 * 1024


@pytest.mark.parametrize(
    ("spans", "overlaps"),
    [
        ([(0, 32), (16, 32), (48, 16), (64, 16)], False),  # Inputs may overlap each other.
        ([(0, 100), (16, 16), (96, 16), (200, 16)], True),
        ([(40, 16), (100, 16), (32, 16), (200, 16)], True),
        ([(0, 16), (16, 16), (32, 32), (48, 16)], True),
        ([(0, 64), (16, 16), (32, 0), (64, 16)], False),
    ],
)
def test_two_inputs_and_two_outputs_overlap_only_where_a_byte_is_written(spans, overlaps):
    assert memory.overlaps_written(*zip(*spans, strict=True), 2) == overlaps
