"""What the passes make of transformers as exporters spell them, and that it is right."""

import functools
import math
from collections import Counter

import exported
import numpy as np
import pytest
from support import assert_close, noise, reference

import tactica
from tactica.ir.values import Values


def sentences(batch, length):
    rng = np.random.default_rng(length)
    kept = np.arange(length) < np.linspace(length, 0, batch)[:, None]  # The last of several has no token at all.
    return {
        "input_ids": rng.integers(0, exported.VOCABULARY, (batch, length)),
        "attention_mask": kept.astype(np.int64),
        "token_type_ids": rng.integers(0, 2, (batch, length)),
    }


def padded_images(batch, height, width):
    mask = np.ones((batch, height, width), np.int64)
    mask[-1, :, width * 2 // 3 :] = 0
    return {"pixel_values": noise(batch, 3, height, width), "pixel_mask": mask}


def one_image(height, width):
    return {"samples": noise(3, height, width)}


# Each has its inputs, and their sizes at min, opt, max and between.
MODELS = {
    "bert": (sentences, [(1, 2), (2, 32), (4, 256), (3, 37)]),
    "detr": (padded_images, [(1, 8, 8), (1, 32, 40), (2, 96, 96), (2, 37, 19)]),
    "table_transformer": (one_image, [(8, 8), (32, 40), (96, 96), (37, 19)]),
}


@functools.cache
def built(name, device):
    inputs, sizes = MODELS[name]
    made, runs = getattr(exported, name)(), [inputs(*size) for size in sizes]
    profile = {key: [run[key].shape for run in runs[:3]] for key in runs[0]}
    return made, runs, tactica.build(made, [profile], device, "fp32", effort=0)


def plan_of(engine):
    (plan,) = engine._plans
    return plan


def every_step(engine):
    """With those that run once: the first decoder layer attends to weights alone."""
    return [step for segment in plan_of(engine).segments() for step in (*segment.shape_steps, *segment.steps)]


@pytest.mark.parametrize(("name", "count"), [("bert", 12), ("detr", 18), ("table_transformer", 18)])
def test_each_attention_is_one_step(name, count, device):
    steps = every_step(built(name, device)[2])
    assert Counter(step.kind for step in steps)["attention"] == count
    assert {step.kind for step in steps if any("Softmax" in node for node in step.nodes)} == {"attention"}


@pytest.mark.parametrize("name", MODELS)
def test_nothing_the_size_of_a_square_mask_is_stored(name, device):
    _, runs, engine = built(name, device)
    plan, largest = plan_of(engine), runs[2]
    values = Values({symbol: largest[at.input].shape[at.position] for symbol, at in plan.origins.items()})
    tokens = 256 if name == "bert" else (96 // 4) ** 2
    stored = {buffer for step in every_step(engine) for buffer in step.buffers}
    batch = 1 if name == "table_transformer" else len(next(iter(largest.values())))
    assert max(math.prod(values.all(plan.buffers[buffer].shape)) for buffer in stored) < batch * tokens**2


@pytest.mark.parametrize("name", MODELS)
def test_one_engine_is_right_at_min_opt_max_and_between(name, device, caplog):
    made, runs, engine = built(name, device)
    for inputs in runs:
        assert_close(engine.run(inputs), reference(made, inputs), 1e-3)
    assert "untuned" not in caplog.text


def test_a_bert_layer_has_four_products_since_q_k_and_v_are_one(device):
    layer = [step for step in plan_of(built("bert", device)[2]).steps() if "/layer.5/" in "".join(step.nodes[:1])]
    products = [step for step in layer if step.kind == "matmul"]
    assert [sum("MatMul" in node for node in step.nodes) for step in products] == [3, 1, 1, 1]
    assert any("Erf" in node for node in products[2].nodes), "GELU belongs in the product's epilogue"
    assert len(layer) <= 7


def test_work_that_depends_on_shapes_alone_is_not_done_in_each_run(device):
    engine = built("table_transformer", device)[2]
    assert any("CumSum" in node for step in every_step(engine) for node in step.nodes)
    assert not any("CumSum" in node for step in plan_of(engine).steps() for node in step.nodes)
