"""Hold `tactica.compile` and the backend of `torch.compile` against the modules that they stand for.

The suite `small` has models of timm and transformers as their users call them, and calls each at a second shape too.
"""

import argparse
import inspect
import logging
import multiprocessing
import time
import warnings
from collections.abc import Callable
from logging.handlers import BufferingHandler
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import tactica
from benchmarks import measure, zoo
from benchmarks.turns import cores, summarize
from benchmarks.workloads import ERROR_LIMITS
from tactica.pytorch.dynamo import backend

Keywords = dict[str, Any]
WAYS = ("tactica.compile", "torch.compile")
TIMM = """resnet18 mobilenetv3_small_050 convnext_atto nf_regnet_b0 efficientvit_b0 mobilevit_xxs levit_128s
    vit_tiny_patch16_224 eva02_tiny_patch14_224 swin_tiny_patch4_window7_224""".split()  # noqa: SIM905
VOCABULARY = 1000


def text(batch: int, prefix: str = "") -> Keywords:
    """A larger batch is also longer, and has padding."""
    ids = torch.randint(3, VOCABULARY, (batch, 5 + 7 * batch))
    mask = torch.ones_like(ids)
    mask[1:, -4:] = 0
    return {f"{prefix}input_ids": ids, f"{prefix}attention_mask": mask}


def pixels(batch: int) -> Keywords:
    return {"pixel_values": torch.randn(batch, 3, 64 * batch, 96)}


_ENCODER = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
_TEXT = _ENCODER | {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_BOTH = {"d_model": 64} | {
    f"{half}_{name}": n
    for half in ("encoder", "decoder")
    for name, n in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 128))
}
_RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
_RESNET = {"model_type": "resnet", "depths": [1] * 4, "hidden_sizes": [16, 32, 32, 64], "out_features": ["stage4"]}
# Each class with the settings that make it narrow and shallow, and its arguments at a batch size.
TRANSFORMERS: dict[str, tuple[Keywords, Callable[[int], Keywords]]] = {
    "BertForSequenceClassification": (_TEXT, text),
    "DebertaV2Model": (_TEXT | _RELATIVE, text),
    "ModernBertForMaskedLM": (_TEXT | {"local_attention": 8}, text),
    "GPT2LMHeadModel": (_TEXT, text),
    "LlamaForCausalLM": (_TEXT | {"num_key_value_heads": 2}, text),
    "MixtralForCausalLM": (_TEXT | {"num_key_value_heads": 2, "num_local_experts": 4}, text),
    "T5ForConditionalGeneration": (
        {"d_model": 64, "d_ff": 128, "num_layers": 2, "vocab_size": VOCABULARY},
        lambda batch: text(batch) | text(batch, "decoder_"),
    ),
    "WhisperModel": (
        _BOTH | {"max_source_positions": 50},
        lambda batch: {"input_features": torch.randn(batch, 80, 100)} | text(batch, "decoder_"),
    ),
    "Wav2Vec2ForCTC": (
        _ENCODER | {"conv_dim": [32] * 7},
        lambda batch: {"input_values": torch.randn(batch, 4000 * batch)},
    ),
    "CLIPModel": (
        {"text_config": _TEXT, "vision_config": _ENCODER | {"image_size": 64}},
        lambda batch: text(batch) | {"pixel_values": torch.randn(batch, 3, 64, 64)},
    ),
    "DetrForObjectDetection": (_BOTH | {"backbone_config": _RESNET}, pixels),
    "SegformerForSemanticSegmentation": ({"depths": [1] * 4}, pixels),
}
SUITES = zoo.SUITES | {"small": " ".join([*TIMM, *TRANSFORMERS])}


def create(workload: str, device: str) -> tuple[nn.Module, list[Keywords]]:
    """The module, and its calls: the example, another like it and, unless the workload has a batch, a larger one."""
    if workload in TRANSFORMERS:
        (settings, arguments), kind = TRANSFORMERS[workload], getattr(hf, workload)
        torch.manual_seed(0)
        net = kind(kind.config_class(**settings)).eval().to(device)
        return net, [pytree.tree_map(lambda x: x.to(device), arguments(batch)) for batch in (1, 1, 2)]
    net, x = zoo.create(workload if ":" in workload else f"{workload}:1", device)
    given = [x, x.flip(-1)] if ":" in workload else [x, x.flip(-1), torch.cat([x.flip(-2), -x])]
    name = next(iter(inspect.signature(net.forward).parameters))
    return net, [{name: one} for one in given]


def tensors(result: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]


def attempt(case: tuple[str, str, str]) -> tuple[bool, str]:
    workload, way, device = case
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.compiler.reset()
    logging.getLogger("tactica").addHandler(log := BufferingHandler(1000))
    precision = "fp32" if device == "cpu" else "fp16"
    try:
        measure.open_device(device)
        (net, (example, *calls)), began = create(workload, device), time.perf_counter()
        options = {"device": device, "precision": precision, "effort": 0}
        if way == WAYS[0]:
            if "use_cache" in inspect.signature(net.forward).parameters:
                example, *calls = (call | {"use_cache": False} for call in (example, *calls))
            fast = tactica.compile(net, example, **options)
        else:
            fast = torch.compile(net, backend=backend, options=options)
        error = max(measure.relative_error(tensors(fast(**call)), tensors(net(**call))) for call in calls)
    except Exception as failure:
        return False, f"{workload:34}{way:17}{summarize(failure)}"
    left = [record.getMessage()[:200] for record in log.buffer if "plain PyTorch" in record.getMessage()]
    line = f"{workload:34}{way:17}error {error:.0e} in {time.perf_counter() - began:.0f} s {' '.join(left)}"
    return error <= ERROR_LIMITS[precision] and not left, line


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.from_pytorch", description=__doc__)
    parser.add_argument("workloads", nargs="+", metavar="NAME[:BATCH]", help=f"or a suite: {', '.join(SUITES)}")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--jobs", type=int, default=cores(), help="processes (default: one for each core)")
    args = parser.parse_args()
    names = [name for given in args.workloads for name in SUITES.get(given, given).split()]
    cases, passed = [(name, way, args.device) for name in names for way in WAYS], 0
    with multiprocessing.get_context("spawn").Pool(args.jobs) as pool:
        for holds, line in pool.imap_unordered(attempt, cases):
            print(line, flush=True)
            passed += holds
    print(f"{passed} of {len(cases)} ran whole on tactica, within the limit")
    return int(passed < len(cases))


if __name__ == "__main__":
    raise SystemExit(main())
