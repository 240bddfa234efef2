import json
import shlex

import onnx
import pytest

import tactica
from benchmarks.decoders import decoder


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    onnx.save(decoder("genai"), path := tmp_path_factory.mktemp("decoder") / "model.onnx")
    return path


def test_an_engine_with_state_is_built_shown_run_and_timed(cli, path, tmp_path):
    engine = tmp_path / "model.engine"
    built = cli("build", path, "-o", engine, "--state", "auto", "--max", "past_sequence_length=20", "--device", "cpu")
    line = "past_key_values.0.key from present.0.key and 3 more, with room for 20"
    assert line in " ".join(built.out.split())
    assert line in " ".join(cli("inspect", engine, "--device", "cpu").out.split())
    ran = json.loads(cli("run", engine, "--random", "--shape", "input_ids:2x5", "--device", "cpu", "--json").out)
    assert [(one["name"], one["shape"]) for one in ran["outputs"]] == [("logits", [2, 5, 128])]
    timed = json.loads(cli("bench", engine, "--batch", 2, "--iterations", 2, "--device", "cpu", "--json").out)
    assert [timed[key] for key in ("batch", "prompt", "tokens", "sequences")] == [2, 10, 10, 2]
    assert timed["tokens_per_second"] == pytest.approx(2000 / timed["token_ms"]["mean"])
    assert "capacity of 20" in cli("bench", engine, "--prompt", 15, "--tokens", 9, "--device", "cpu").err


def test_bench_gives_a_decoder_state_of_itself(cli, path):
    rates = "--peak-tflops", 1, "--peak-bandwidth", 10
    shown = cli("bench", path, "--prompt", 4, "--tokens", 3, "--iterations", 1, "--profile", *rates, "--device", "cpu")
    assert all(word in shown.out for word in ("First token", "tokens/s", "GroupQueryAttention"))


def test_the_profile_that_check_proposes_takes_an_empty_cache_and_a_full_one(cli, path, tmp_path):
    (line,) = (line for line in cli("check", path).out.splitlines() if "--min" in line)
    assert cli("check", path, *shlex.split(line)).status == 0
    assert cli("build", path, "-o", tmp_path / "e", *shlex.split(line), "--device", "cpu").status == 0
    profiles = tactica.load(tmp_path / "e", "cpu").profiles
    assert [one.by_axis()["past_key_values.1.value"][2] for one in profiles] == [(0, 512, 2048)] * 2
    assert [one.by_axis()["input_ids"][1] for one in profiles] == [(1, 1, 1), (2, 256, 2048)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--state", "h_in"], "--state 'h_in' is malformed"),
        (["--state", "a=b,a=c"], "more than once"),
        (["--state", "a=b"], "'a', which is not an input"),
        (["--max", "input_ids=8"], "'input_ids' has a max alone"),
    ],
)
def test_wrong_flags_name_the_cause(cli, path, tmp_path, words, message):
    refused = cli("build", path, "-o", tmp_path / "e", *words)
    assert refused.status
    assert message in refused.err
