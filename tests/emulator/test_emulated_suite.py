"""A slice of the GPU's tests, on the emulator. `make test-emulated` runs them all."""

from pathlib import Path

import pytest

import emulator

ROOT = Path(__file__).parents[2]
TACTICS = "tests/backends/test_cuda_tactics.py::"
DECODING = "tests/backends/test_cuda_decoding.py::"
OVERFLOW = "tests/compiler/test_float16_overflow.py::"
DEFERRED_CHECK = "tests/passes/test_overflow_checks.py::test_the_reader_reports_the_overflow"
UNTIMED = [f"{TACTICS}test_the_first_choices_are_right[{name}]" for name in ("conv-strided", "attention-32-padded")]
SLICES = {
    "sm_90,processors=2,triton=1": ["tests/emulator/kernel_checks.py", "tests/emulator/triton_checks.py"],
    "sm_75": [*UNTIMED, f"{DECODING}test_packed_weights_can_be_refitted", DEFERRED_CHECK],
    "sm_89": [
        f"{OVERFLOW}test_a_faint_input_on_the_gpu_raises_and_is_right_when_repeated",
        f"{OVERFLOW}test_silence_and_one_loud_value_among_faint_ones_pass_on_the_gpu",
    ],
    "sm_90,processors=16,seed=2": [f"{DECODING}test_one_query_reads_no_key_past_its_length[64-heads0--1-0.0]"],
    "sm_86,seed=1": [*UNTIMED, f"{TACTICS}test_the_first_choices_are_right[layer-norm]"],
    "sm_90,processors=4,seed=1": [*UNTIMED, f"{TACTICS}test_every_tactic_is_right_in_fp16[product-odd-columns]"],
    "sm_90,seed=3": [
        "tests/compiler/test_device_sizes.py",
        "tests/compiler/test_waves.py::test_waves_give_the_bits_of_single_steps",
        DEFERRED_CHECK,
    ],
    "sm_80,processors=2": [
        f"{TACTICS}test_the_first_choices_are_right[{name}]" for name in ("conv-groups-of-24", "attention-stored-bias")
    ]
    + [f"{TACTICS}test_an_infinity_stays_in_its_group[1]"],
    "sm_90,seed=4": [
        f"{TACTICS}test_attention_that_is_persistent_or_splits_its_keys",
        f"{TACTICS}test_mma_attention_that_splits_its_keys",
    ],
    "sm_90": [f"tests/runtime/test_{name}.py" for name in ("cuda_guest", "session", "staging")],
}


@pytest.mark.skipif(emulator.is_active(), reason="the whole suite is on the emulator")
@pytest.mark.parametrize("machine", SLICES)
def test_on(machine):
    tests = [ROOT / test for test in SLICES[machine]]
    assert " passed" in emulator.python(
        machine, "-m", "pytest", "-qx", "-pno:cacheprovider", "--device", "cuda", *tests
    )
