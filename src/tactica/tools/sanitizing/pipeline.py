"""`sanitize`."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from onnx import helper, numpy_helper

import tactica
from tactica.errors import Error, ModelError, ShapeError
from tactica.importer.symbols import NeedsExample
from tactica.ir.interface import Example
from tactica.onnx_model import graphs, model_files, reader, signature, structure
from tactica.onnx_model.graphs import TensorInfo
from tactica.onnx_model.stored_tensors import TensorReader

from .. import comparing, samples
from ..checking.profiles import completed
from ..sizing import typed
from ..sizing.relations import Relations
from ..sizing.space import Space, example_of
from . import absorbing, conversions, folding, interface, pruning
from .editor import DEAD_NODES, Editor, Rule, Session
from .facts import Facts, prove
from .verifying import Differs, Verification, Verifier

LARGEST_FOLD = 64 << 20
_MOST_PASSES = 16
_ABSORBED = "nodes absorbed by a Conv or Gemm"
_FIRST_WITH_PLAIN_WEIGHTS = 4
"""The IR version from which a weight need not be an input too."""


@dataclass
class Sanitized:
    nodes_before: int
    nodes_after: int
    changes: dict[str, int]
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    verification: Verification | None
    notes: list[str]
    files: list[Path]
    model: onnx.ModelProto = field(repr=False)


def node_count(model: onnx.ModelProto) -> int:
    """The nodes of subgraphs count too."""
    return sum(1 for _ in graphs.walk(model.graph.node))


def _rules(constants: bool, shapes: bool, absorb: bool) -> list[tuple[str, Rule]]:
    offered: list[tuple[bool, str, Rule]] = [
        (True, "no-op nodes removed", pruning.drop_no_ops),
        (constants, "constants folded", folding.fold_constants),
        (constants, "branches decided", folding.take_branch),
        (shapes, "shape arithmetic folded", folding.fold_sizes),
        (shapes, "reshapes simplified", folding.fold_views),
        (True, "pairs of nodes merged", pruning.merge_pairs),
        (absorb, _ABSORBED, absorbing.into_convolution),
        (absorb, _ABSORBED, absorbing.padding_into_convolution),
        (absorb, _ABSORBED, absorbing.into_gemm),
        (True, "repeated nodes removed", pruning.drop_repeats),
    ]
    return [(what, rule) for wanted, what, rule in offered if wanted]


def _for_onnx_ir(model: onnx.ModelProto) -> None:
    """Replace the two forms that onnx-ir misreads: sparse tensors, and a subgraph's output that is an outer tensor."""
    tensors = TensorReader(None)
    for graph in graphs.nested(model.graph):
        for sparse in graph.sparse_initializer:
            graph.initializer.append(
                numpy_helper.from_array(tensors.sparse(sparse, sparse.values.name), sparse.values.name)
            )
        graph.ClearField("sparse_initializer")
        for held in (a for node in graph.node for a in node.attribute if a.name == "sparse_value"):
            dense = numpy_helper.from_array(tensors.sparse(held.sparse_tensor, "of a Constant"))
            held.CopyFrom(helper.make_attribute("value", dense))
        own = graphs.defined(graph)
        for at, value in ((at, value) for at, value in enumerate(graph.output) if value.name not in own):
            graph.node.append(helper.make_node("Identity", [value.name], [f"{value.name}/{graph.name}/{at}"]))
            value.name = graph.node[-1].output[0]


def _normalized(model: onnx.ModelProto, notes: list[str]) -> onnx.ModelProto:
    """With weights that are not inputs, no functions, and no nodes that nothing needs."""
    graph, weights = model.graph, graphs.weight_names(model.graph)
    for at in reversed([at for at, value in enumerate(graph.input) if value.name in weights]):
        del graph.input[at]
    model.ir_version = max(model.ir_version, _FIRST_WITH_PLAIN_WEIGHTS)
    known = graphs.defined(graph)
    for node in graphs.in_order(graph.node, graphs.output_names(model)):
        if missing := [name for name in graphs.reads(node) if name not in known]:
            raise ModelError(f"node {graphs.label(node)!r} reads {missing[0]!r}, which nothing gives.")
    for node in filter(graphs.is_standard, graphs.walk(graph.node)):
        schema = graphs.schema("", node.op_type, graphs.opset(model))
        if schema and (len(node.input) < schema.min_input or not node.output):
            raise ModelError(
                f"node {graphs.label(node)!r} lacks an input or an output that a {node.op_type} must have."
            )
    reader.read(model)  # It refuses damaged weights.
    structure.check(model, lambda *_: True)  # Unknown operators are kept, but calls may not expand without bound.
    if model.functions and not model_files.is_too_large(model):
        try:
            model = onnx.inliner.inline_local_functions(model)
        except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
            notes.append(f"The model's functions are left as they are: {comparing.first_line(error)}.")
    _for_onnx_ir(model)
    return model


def _study(model: onnx.ModelProto, given: Example) -> tuple[list[Example], interface.Meanings]:
    """Calls that suit it, and what its inputs' and outputs' dims mean. Raises `ModelError` if it cannot be typed."""
    known = typed.before(model, typed.is_unknown(model))
    if known is None:
        return [], {}
    recipe = reader.read(known)
    try:
        space = Space(recipe, given.shapes, given.values)
    except NeedsExample:
        return [], {}
    points = [space.scaled(1, 0.5), space.scaled(2, 0.3, 5), space.scaled(3, 0.2, 2)]
    calls = [space.call_at(point) for point in points if point is not None]
    if given.shapes or not calls:
        calls.insert(0, completed(space, given)[1])
    graph, formulas = space.imported.graph, Relations(space).formulas
    names = [value.name for value in (*recipe.model.graph.input, *recipe.model.graph.output)]
    meanings = {name: formulas.shape(t.shape) for name, t in zip(names, (*graph.inputs, *graph.outputs), strict=True)}
    return [call for at, call in enumerate(calls) if call not in calls[:at]], meanings


@dataclass
class _Job:
    original: onnx.ModelProto
    examples: list[Example]
    infers: bool
    passes: int
    largest_fold: int
    notes: list[str]

    def facts(self, model: onnx.ModelProto) -> Facts:
        try:
            return prove(model, next(iter(self.examples), Example({}, {}))) if self.infers else Facts()
        except ModelError as error:
            self.notes.append(f"Shapes are left as they were, since tactica cannot work them out: {error}")
            self.infers = False
            return Facts()

    def simplified(self, rules: Sequence[tuple[str, Rule]]) -> tuple[onnx.ModelProto, Session]:
        model = copy.deepcopy(self.original)
        session = Session(graphs.opset(model), self.largest_fold)
        for _ in range(self.passes):
            session.facts, before = self.facts(model), session.changes.total()
            model = session.edit(model, lambda graph: Editor(session, graph, rules).run())
            if session.changes.total() == before:
                return model, session
        session.facts = self.facts(model)
        return model, session

    def converted(self, model: onnx.ModelProto, session: Session, convert: Any, *arguments: Any) -> onnx.ModelProto:
        """A conversion's unused Casts were never in the model, so they do not count as removed."""
        dead = session.changes.pop(DEAD_NODES, 0)
        model = session.edit(model, lambda graph: convert(graph, session, *arguments))
        session.changes[DEAD_NODES], session.facts = dead, self.facts(model)
        return model


def sanitize(
    model: graphs.Source,
    output: str | os.PathLike[str] | None = None,
    *,
    input_shapes: Mapping[str, interface.Dims] | None = None,
    outputs: Sequence[str] | None = None,
    exclude_outputs: Sequence[str] = (),
    fold_constants: bool = True,
    fold_shapes: bool = True,
    infer_shapes: bool = True,
    passes: int | None = None,
    largest_fold: int = LARGEST_FOLD,
    fp16: bool = False,
    size_bounds: Mapping[str, int] | None = None,
    verify: bool = True,
    inputs: Mapping[str, Any] | None = None,
    weights_folder: str | os.PathLike[str] | None = None,
    external_weights: model_files.Beside | None = None,
) -> Sanitized:
    """Simplify a model, and write it to `output` if that is given. The result's `model` is standard ONNX.

    input_shapes      new shapes by input name; a name, None or -1 is a dynamic dim
    outputs           the tensors to make the outputs, less `exclude_outputs`
    largest_fold      the bytes that a folded constant may have, where that is more than it is made from
    fp16              compute in float16 inside
    size_bounds       caps for sizes that data decides, by tensor name, or under "" for all
    verify, inputs    run it before and after, on `inputs` and on random ones, and raise if the results differ
    weights_folder    where the model's external weights are, if not beside it
    external_weights  how to write the weights outside the file. They are anyway if they were, or exceed 2 GB.
    """
    tactica.load_plugins()
    loaded, inputs = model_files.load(model, weights_folder), dict(inputs or {})
    notes: list[str] = []
    if output is not None:
        model_files.refuse_overwriting(output, loaded.files)
    before = node_count(loaded.model)
    interface.choose_outputs(loaded.model.graph, outputs, exclude_outputs)
    original = _normalized(loaded.model, notes)
    interface.override_inputs(original.graph, input_shapes or {})
    try:
        examples, meanings = _study(original, samples.call_of(inputs))
    except ModelError as error:
        if input_shapes:
            raise ShapeError(f"the model cannot take those input shapes: {error}") from None
        if infer_shapes:
            raise ModelError(
                f"{error} If the model is sound, turn shape inference off: --no-shape-inference."
            ) from None
        examples, meanings = [], {}

    verifier = None
    if verify:
        specs = signature.input_specs(original.graph)
        with contextlib.suppress(NeedsExample):
            examples = examples or [Example(example_of(specs, samples.call_of(inputs).shapes).shapes, {})]
        calls = [samples.inputs_for(original.graph, call, seed) for seed, call in enumerate(examples)]
        calls = [call | inputs if at == 0 else call for at, call in enumerate(calls)]
        verifier = Verifier(original, calls, bool(inputs))

    job = _Job(original, examples, infer_shapes, passes or _MOST_PASSES, largest_fold, notes)
    for absorb in (fold_constants, False):
        result, session = job.simplified(_rules(fold_constants, fold_constants and fold_shapes, absorb))
        if fp16:
            result = job.converted(result, session, conversions.to_half)
        try:
            tolerance = comparing.default_tolerance(original, "fp16" if fp16 else "fp32")
            verification = verifier.verify(result, tolerance) if verifier else None
            break
        except Differs as difference:
            if _ABSORBED not in session.changes:
                advice = "Keep it in float32" if fp16 else "Try it without folding, and please report this"
                raise Error(
                    f"the result would not compute the same, so nothing is written: {difference}. {advice}."
                ) from None
            notes.append(f"No node is absorbed by a Conv or Gemm, since the rounding changed a result: {difference}.")
    if size_bounds:
        result = job.converted(result, session, conversions.bound_sizes, size_bounds)
    if job.infers:
        interface.record_shapes(result.graph, session.facts, meanings)
    if untyped := [value.name for value in result.graph.output if not value.type.WhichOneof("value")]:
        raise Error(f"the type of {untyped[0]!r} cannot be worked out, so it cannot be made an output.")

    had_external = len(loaded.files) > isinstance(model, (str, os.PathLike))
    beside = external_weights or (model_files.Beside() if had_external else None)
    return Sanitized(
        before,
        node_count(result),
        dict((+session.changes).most_common()),
        list(map(TensorInfo.declared, result.graph.input)),
        list(map(TensorInfo.declared, result.graph.output)),
        verification,
        notes,
        [] if output is None else model_files.save(result, output, beside, loaded.files),
        result,
    )
