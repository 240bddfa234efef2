"""A model's graph after the passes, with no kernel compiled."""

from tactica.importer.convert import convert
from tactica.ir.dtypes import F16, I8
from tactica.ir.interface import Profile
from tactica.ir.ops import Require
from tactica.ir.tensors import Phase
from tactica.ir.values import Values
from tactica.onnx_model import reader
from tactica.passes.context import Context
from tactica.passes.pipeline import optimize

CARD = {"narrow": F16, "tensor_cores": True, "eight_bit": (I8,)}
"""What a recent GPU asks for in fp16."""
ON_CARD = {"simulate": "sm_90", "precision": "fp16", "tolerance": 1e-2}
"""The same for `support.check`."""


def half_precision(device):
    """What `support.check` takes to run in fp16 on a GPU, or as one would."""
    return ON_CARD if device == "cpu" else {"device": device, "precision": "fp16", "tolerance": 1e-2}


def optimized(made, is_for_gpu=False, **settings):
    imported = convert(reader.read(made), Profile(), is_for_gpu=is_for_gpu)
    optimize(imported.graph, Context(Values(imported.symbols.hints), **settings))
    return imported.graph


def ops(graph, phase=Phase.RUN):
    return [op for op in graph.ops if not isinstance(op, Require) and op.output.phase is phase]


def kinds(graph, phase=Phase.RUN):
    return [type(op).__name__ for op in ops(graph, phase)]
