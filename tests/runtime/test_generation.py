import numpy as np
import pytest
from decoding import CAPACITY, Reference, greedy, stateful
from support import model, needs_recent_reference

import tactica

LAYOUTS = ["optimum", "genai", pytest.param("static", marks=needs_recent_reference)]
PROMPTS = [[5, 17, 99, 3], [42], [7, 8]]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_greedy_tokens_are_the_references_alone_and_in_a_padded_batch(layout, device):
    context, wanted = stateful(layout, device).context(), [greedy(layout, prompt, 7) for prompt in PROMPTS]
    assert list(context.generate(PROMPTS[0], 7)) == wanted[0]
    assert np.stack(list(context.generate(PROMPTS, 7)), 1).tolist() == wanted
    padded = np.array([[0] * (4 - len(prompt)) + prompt for prompt in PROMPTS])
    assert np.stack(list(context.generate(padded, 7, attention_mask=padded > 0)), 1).tolist() == wanted


def test_rows_end_at_a_stop_token(device):
    context, wanted = stateful("genai", device).context(), [greedy("genai", prompt, 7) for prompt in PROMPTS[:2]]
    stops = [wanted[0][1], wanted[1][4]]
    ends = [next(at for at, token in enumerate(row) if token in stops) for row in wanted]
    assert list(context.generate(PROMPTS[0], 7, stop=stops)) == wanted[0][: ends[0] + 1]
    rows = [[row[min(at, end)] for at in range(max(ends) + 1)] for row, end in zip(wanted, ends, strict=True)]
    assert np.stack(list(context.generate(PROMPTS[:2], 7, stop=stops)), 1).tolist() == rows


def test_every_token_that_fits_comes_before_the_capacity_is_an_error(device):
    found, fitting = [], CAPACITY - len(PROMPTS[0]) + 1
    with pytest.raises(tactica.ShapeError, match="holds 12 tokens, and 1 more"):
        found.extend(stateful("genai", device).context().generate(PROMPTS[0], 100))
    assert found == greedy("genai", PROMPTS[0], fitting)


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1.0), (5, 0.7)])
def test_samples_follow_the_seed_and_the_kept_probabilities(top_k, top_p, device):
    context, draws = stateful("genai", device).context(), 64
    options = {"temperature": 0.8, "top_k": top_k, "top_p": top_p}
    logits = Reference("genai", 1).logits(np.array([[42]]))[0, -1].astype(np.float64) / 0.8
    order = np.argsort(-logits)[:top_k] if top_k else np.arange(len(logits))
    through = np.cumsum(np.exp(logits[order])) / np.exp(logits[order]).sum()
    through = through[: np.searchsorted(through, top_p) + 1]
    uniform = np.random.default_rng(3).random(draws, np.float32)
    (got,) = context.generate([[42]] * draws, 1, seed=3, **options)
    assert got.tolist() == order[np.searchsorted(through, uniform * through[-1])].tolist()
    one, same, other = (list(context.generate([42], 8, seed=seed, **options)) for seed in (1, 1, 2))
    assert one == same != other


def test_a_generator_that_was_overtaken_stops(device):
    context = stateful("genai", device).context()
    first = context.generate([1, 2], 5)
    next(first)
    list(context.generate([3], 2))
    with pytest.raises(tactica.Error, match="used for something else"):
        next(first)


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([], {}, "None may be empty"),
        ("hello", {}, "list of token ids"),
        ([1.5], {}, "list of token ids"),
        ([-1], {}, "out of range"),
        ([1] * 13, {}, "13 more would pass its capacity of 12"),
        ([1], {"temperature": -1}, "temperature is a number from 0"),
        ([1], {"top_k": 5}, "Give a temperature"),
        ([1], {"temperature": 1, "top_p": 0}, "`top_p` is above 0"),
        ([1], {"stop": "end"}, "a token of `stop`"),
        ([1, 2], {"attention_mask": [1]}, "the shape of `ids`"),
        ([1], {"inputs": {"attention_mask": [[1]]}}, "makes input 'attention_mask' itself"),
    ],
)
def test_wrong_arguments_are_refused_at_once(ids, options, message, device):
    with pytest.raises(tactica.Error, match=message):
        stateful("genai", device).context().generate(ids, 3, **options)


def test_generate_needs_state():
    engine = tactica.build(model("(float[2] x) => (float[2] y) { y = Neg(x) }"), device="cpu")
    with pytest.raises(tactica.ModelError, match='state="auto"'):
        engine.context().generate([1], 3)
