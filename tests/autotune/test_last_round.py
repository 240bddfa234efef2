"""Short steps are timed again between their neighbours, and what wins there is what the engine runs."""

import json
import math

import pytest
from support import check, model, noise

from tactica.autotune import last_round
from tactica.autotune.last_round import Entrant
from tactica.backends.cuda.target import Target
from tactica.runtime.discovery import open_device


def settled(steps, times, window_ms):
    """Each job's pick, and the races that were run. `window_ms` gives a sequence's time."""
    entrants = {job: Entrant(job, own, min(own, key=own.get)) for job, own in times.items()}
    races = []

    def time(race):
        races.append((race.job, "".join(race.window), race.finalists))
        return {name: window_ms(dict(race.sequence(name))) for name in race.finalists}

    last_round.run(steps, entrants, time)
    return {job: one.pick for job, one in entrants.items()}, races


TIMES = {job: {"crowded": 0.0030, "spread": 0.0033, "slow": 0.0045} for job in "abcd"}


def test_a_runner_up_wins_where_it_suits_the_pick_before_it():
    def window_ms(picks):
        return 0.02 - 0.001 * (picks.get("b") == "spread") * (1 + (picks.get("c") == "spread"))

    picks, races = settled("dabcabcabcabc", TIMES, window_ms)
    assert picks == {"a": "crowded", "b": "spread", "c": "spread", "d": "crowded"}
    assert races[2] == ("b", "cabca", ["crowded", "spread"])


def test_a_gain_within_the_noise_changes_no_pick():
    picks, _ = settled("abab", TIMES, lambda picks: 0.02 - 0.0001 * (picks["a"] == "spread"))
    assert set(picks.values()) == {"crowded"}


def test_long_windows_and_lone_steps_are_not_raced():
    assert settled("ab", TIMES | {"b": {"crowded": 0.5, "spread": 0.51}}, None)[1] == []
    assert settled("aaa", TIMES, None)[1] == []


@pytest.mark.gpu
def test_the_engine_takes_the_winners_and_a_second_build_finds_them_in_the_cache(tmp_path, monkeypatch):
    if not Target.named(open_device("cuda").architecture).overlaps:
        pytest.skip("kernels do not overlap on this card")
    monkeypatch.setenv("TACTICA_DISABLE", "triton,cublaslt,cudnn")
    monkeypatch.setattr(last_round, "_MAX_SLOWDOWN", math.inf)
    monkeypatch.setattr(last_round, "_MAX_WINDOW_MILLISECONDS", math.inf)
    weights = {"u": noise(64, 128) / 8, "v": noise(128, 64) / 11}
    made = model("(float[N,64] x) => (float[N,64] y) { p = MatMul(x, u) r = Relu(p) y = MatMul(r, v) }", weights)
    path, profiles = tmp_path / "timings", [{"x": ((40, 64), (128, 64), (130, 64))}]

    def build():
        inputs = {"x": noise(128, 64)}
        options = {"device": "cuda", "precision": "fp16", "effort": 1, "profiles": profiles, "timing_cache": path}
        engine = check(made, inputs, tolerance=5e-3, **options)
        return [step.tactic for step in engine.context().profile(inputs) if step.kind == "matmul"], engine.report.timed

    (cold, _), (warm, timed) = build(), build()
    assert (warm, timed) == (cold, 0)
    document = json.loads(path.read_text())
    race = list(document["times"].values())[-1]
    other = next(name for name in race if name != cold[-1])
    race[other] /= 100
    path.write_text(json.dumps(document))
    assert build() == ([cold[0], other], 0)

    # Another winner of the first race changes the second one's window, which is then timed with it.
    first = list(document["times"].values())[-2]
    other = next(name for name in first if name != cold[0])
    first[other] /= 100
    path.write_text(json.dumps(document))
    (picked, _), timed = build()
    assert (picked, timed) == (other, len(race))
