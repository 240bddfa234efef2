"""From a recipe to a plan, for one profile and one device."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tactica.autotune.kernels import Kernels, NotCompiled
from tactica.autotune.points import Points, find_points, with_batches
from tactica.autotune.selection import Job, Selector
from tactica.autotune.timing_cache import TimingCache
from tactica.backends import specs
from tactica.backends.describe import Described, describe
from tactica.backends.tactics import Backend, Implementation, KernelOptions, Source
from tactica.errors import DeviceError, listed
from tactica.importer.convert import Imported, convert
from tactica.importer.matching import parameters
from tactica.ir import scalars
from tactica.ir.contractions import Contraction
from tactica.ir.dtypes import F16, F32, OBJECT, DType
from tactica.ir.graph import Graph
from tactica.ir.interface import Example, Profile, TensorSpec
from tactica.ir.ops import LoopGroup, LoopNest, Op, Primitive, Read, Scatter
from tactica.ir.recurrence import RecurrentLayer
from tactica.ir.state import State
from tactica.ir.tensors import Phase, Tensor
from tactica.ir.values import Values
from tactica.ir.weights import Weight
from tactica.onnx_model.decoders import cache_pairs, token_input
from tactica.onnx_model.reader import Recipe
from tactica.onnx_model.signature import input_specs
from tactica.passes.context import Context, Policy
from tactica.passes.pipeline import optimize
from tactica.passes.state import Kept, narrow_caches, place_state, store_state
from tactica.plan import plan as plans
from tactica.plan.launches import Kernel
from tactica.plan.plan import Plan, Tactic
from tactica.plugins.launches import Launch
from tactica.quantize.quantizers import with_quantizers
from tactica.report import BuildReport, Cause, Progress, counter
from tactica.runtime.binding import Layout, Unmet
from tactica.runtime.device import Device
from tactica.runtime.targets import AbsentDevice

from .assembly import Assembler, step_nodes, traffic
from .collector import collecting_rarely
from .device_sizes import SegmentJoiner
from .directions import alternate_directions
from .dump import Dump
from .faint_inputs import check_on_device, narrowed_inputs
from .options import Options
from .pins import Pins
from .slow_steps import roofline, slow_steps
from .waves import arrange_waves


def backend_for(device: Device, simulate: str | None = None) -> Backend:
    from tactica.backends.cuda.target import Target

    if device.name == "cpu" and simulate is not None:
        from tactica.backends.cpu.simulation import SimulatedBackend

        return SimulatedBackend(Target.named(simulate))
    if device.name == "cpu":
        from tactica.backends.cpu.backend import CpuBackend

        return CpuBackend()
    from tactica.backends.cuda.backend import CudaBackend

    if isinstance(device, AbsentDevice):
        return CudaBackend(Target.named(device.name))
    return CudaBackend.for_device(device)


def _tensor_spec(name: str, tensor: Tensor, is_tensor: bool = True) -> TensorSpec:
    shape = tuple(extent if isinstance(extent, int) else None for extent in tensor.shape)
    return TensorSpec(name, tensor.dtype, shape if is_tensor else None)


@dataclass
class Pipeline:
    recipe: Recipe
    options: Options
    device: Device
    report: BuildReport
    timing_cache: str | os.PathLike[str] | None = None
    progress: Progress | None = None
    dump: str | os.PathLike[str] | None = None
    backend: Backend | None = None
    """One to use in the place of the device's own."""

    @collecting_rarely()
    def plan(self, profile: Profile, example: Example | None = None) -> Plan:
        """With an example, an untuned plan that holds for it. Without, raises `NeedsExample` if it needs one."""
        with contextlib.closing(self.backend or backend_for(self.device, self.options.simulate)) as backend:
            self.report.device, self.report.toolchain = self.device.description, backend.toolchain
            for note in backend.notes if example is None else ():
                self.report.fall_back(note, Cause.MISSING_TOOL)
            try:
                return self._plan(backend, profile, example, self.options.fuse)
            except NotCompiled as failure:
                self.report.fall_back(f"Loops are left unfused, because {failure}", Cause.UNFUSED)
            try:
                return self._plan(backend, profile, example, fuse=False)
            except NotCompiled as failure:
                raise DeviceError(f"{failure}\nCheck the installation of {backend.toolchain}.") from None

    def _plan(self, backend: Backend, profile: Profile, example: Example | None, fuse: bool) -> Plan:
        options, advance = self.options, counter(self.progress, "Optimizing the graph", 2)
        effort = 0 if example else backend.default_effort if options.effort is None else options.effort
        dump = None if self.dump is None else Dump(self.dump, self.options.simulate or self.device.architecture)
        learned, eight_bit = parameters(self.recipe), backend.eight_bit_types
        watched: dict[str, Any] = {name: Weight(array, name in learned) for name, array in self.recipe.weights.items()}
        is_gpu = not self.device.shares_host_memory
        recipe = replace(self._quantized(eight_bit), weights=watched)
        imported = convert(recipe, profile, example, is_gpu, options.state)
        graph, symbols = imported.graph, imported.symbols
        if dump:
            dump.graph("import", graph)
        model, state = self.recipe.model.graph, options.state or State(())
        positions = {value.name: position for position, value in enumerate(model.output)}
        kept = place_state(graph, state.tensors, positions) if state.tensors else []
        pinned = self._pinned(graph, example is None)
        is_decoder = bool(state.capacity or cache_pairs(model))
        points = find_points(graph, symbols, effort, self.report, is_decoder)
        if is_decoder and effort:
            points = with_batches(points, graph, symbols, token_input(model))
        advance()
        types = {node: backend.narrow_type(precision) or F32 for node, precision in pinned.items()}
        policy = Policy(types, frozenset(options.large_tensors), frozenset(options.large_nodes), options.all_large)
        policy.assumes_finite = fuse and not options.nonfinite
        context = Context(
            points.opt, backend.narrow_type(options.storage), backend.tensor_cores, policy, eight_bit, fuse
        )
        context.packs_weights = backend.packs_weights
        if options.storage == "bf16" and context.narrow is None and backend.tensor_cores:
            context.notes.append("This card has no bfloat16 arithmetic, so float32 is used. Build in fp16 for speed.")
        narrow_caches(kept, context)
        optimize(graph, context, dump.graph if dump else None)
        store_state(graph, kept)
        self._report_copied_caches(kept)
        self._report_passes(context)
        if backend.tensor_cores and options.precision != "fp32":
            self._report_exact(policy)
        declared = [spec for spec in input_specs(model) if spec.name not in state.inputs]
        is_narrow = context.narrow is F16 and not options.all_large
        narrowed = narrowed_inputs(graph, declared, options.large_tensors) if is_narrow else ()
        if is_gpu:
            check_on_device(graph, narrowed)
        described = _describe_all(graph, points.opt)
        if is_gpu:
            self._report_complex_steps(described)
        advance()

        kernel_options = KernelOptions(points.opt, effort, tf32=options.uses_tf32, wide=example is not None)
        in_tf32 = _tf32_choices(policy, pinned, graph, options.tf32)
        tactics, blobs, sources = self._choose(backend, kernel_options, imported, points, described, in_tf32)
        # State is written in place after its last reader, which is an order that its tensors do not show.
        overlapping = arrange_waves(graph, points.opt) if is_gpu and fuse and not kept else set()
        tactics = alternate_directions(graph, tactics, overlapping) if is_gpu else tactics
        assembler = Assembler(self.recipe.weights, described, tactics, [one.memory for one in kept], overlapping)
        body = assembler.block(graph)
        setup = assembler.setup()
        given = zip(declared, graph.inputs, strict=True)
        produced = zip((v for v in model.output if v.name not in state.outputs), graph.outputs, strict=True)
        plan = Plan(
            tuple(assembler.buffers),
            setup,
            body,
            tuple(_tensor_spec(spec.name, t, spec.dtype is not OBJECT or spec.shape is not None) for spec, t in given),
            tuple(
                _tensor_spec(v.name, t, t.dtype is not OBJECT or v.type.HasField("tensor_type")) for v, t in produced
            ),
            dict(symbols.origins),
            tuple(imported.blamed),
            blobs,
            tuple(name for name, weight in watched.items() if weight.was_read),
            self.device.description if effort else "",
            points.assignments(),
            tuple(
                plans.StateBuffer(buffer, one.length, one.is_overwritten)
                for buffer, one in zip(assembler.state_buffers, kept, strict=True)
            ),
            any(node.op == "finite" for op in described for node in scalars.walk(*op.bodies())),
            narrowed=narrowed,
        )
        if is_gpu and fuse:  # An unfused plan is for looking at each tensor, which takes its true shape.
            plan = self._with_device_sizes(plan, graph, backend, sources)
        used = {launch.code for launch in plan.launches() if isinstance(launch, Kernel)}
        plan = replace(plan, blobs={key: plan.blobs[key] for key in sorted(used)} | assembler.literals)
        if dump:
            dump.kernels(sources)
            dump.plan(plan)
        self._summarize(plan, points.opt, imported.node_count)
        return plan

    def _with_device_sizes(self, plan: Plan, graph: Graph, backend: Backend, sources: list[Source]) -> Plan:
        """`sources` gains those of its new kernels."""
        reads = (op for op in graph.all_ops() if isinstance(op, Read))
        capacities = {op.symbols[0]: op.capacity for op in reads if op.capacity is not None}
        if not capacities:
            return plan
        kernels = Kernels(backend, self.progress)
        joiner = SegmentJoiner(plan, capacities, sources, kernels, self.options.workspace)
        try:
            joined = joiner.plan()
        except NotCompiled as error:
            self.report.fall_back(f"The host waits for each count, because {error}")
            return plan
        sources += joiner.sources.values()
        return replace(joined, blobs=plan.blobs | kernels.blobs)

    def _quantized(self, eight_bit: tuple[DType, ...]) -> Recipe:
        options, pins = self.options, Pins(self.options.pins)
        simulate = self.device.shares_host_memory and options.simulate is None
        return with_quantizers(
            self.recipe, options.precision, options.quantization, eight_bit, simulate, pins.of, self.report
        )

    def _pinned(self, graph: Graph, check: bool) -> dict[str, str]:
        """The precision of each node that is pinned."""
        pins = Pins(self.options.pins)
        nodes = {node for op in graph.all_ops() for node in op.nodes}
        if check:
            pins.refuse_idle({*nodes, *(node.name for node in self.recipe.model.graph.node)} - {""})
        return {node: precision for node in nodes if (precision := pins.of(node))}

    def _report_passes(self, context: Context) -> None:
        report, widened = self.report, context.precision.widened
        for note in context.notes:
            report.fall_back(note)
        for node, cause in widened.items():
            report.keep_wide(f"node {node!r} reads values from {cause!r} that float16 may not hold")
        if widened:
            node, cause = next(iter(widened.items()))
            report.fall_back(
                f"Float32 is used for {node!r}{f' and {len(widened) - 1} more GEMMs' * (len(widened) > 1)}, since "
                f"float16 may not hold the values from {cause!r}. If it does, pin those nodes to fp16."
            )

    def _report_exact(self, policy: Policy) -> None:
        slow = {
            op.main: cause for op, cause in policy.exact.items() if cause and policy.pinned.keys().isdisjoint(op.nodes)
        }
        for node, cause in slow.items():
            self.report.keep_wide(f"node {node!r} leads to {cause!r}, which needs all of float32's digits")
        if slow:
            self.report.fall_back(
                f"These nodes run in float32 without TF32, since any error in them would change the result of "
                f"{next(iter(slow.values()))!r}: {listed(list(slow)[::-1])}. If that may change, pin them to fp16."
            )

    def _report_copied_caches(self, kept: Sequence[Kept]) -> None:
        if names := [one.spec.input for one in kept if one.is_copied and one.spec.axis is not None and not one.is_new]:
            self.report.fall_back(
                f"These are copied whole at each call, since the model does more than append to them: {listed(names)}."
            )

    def _report_complex_steps(self, described: Mapping[Op, Described]) -> None:
        found = (op.main for op, step in described.items() if any(t.dtype.is_complex for t in step.tensors))
        if nodes := list(dict.fromkeys(found)):
            self.report.fall_back(f"These nodes hold complex numbers, so their kernels are not tuned: {listed(nodes)}.")

    def _choose(
        self,
        backend: Backend,
        kernel_options: KernelOptions,
        imported: Imported,
        points: Points,
        described: Mapping[Op, Described],
        in_tf32: Mapping[Op, bool],
    ) -> tuple[dict[Op, tuple[Tactic, ...]], dict[str, bytes], list[Source]]:
        """The tactics of each step, the code that they call, and its source."""
        symbols = imported.symbols
        known = {name for name, origin in symbols.origins.items() if not (origin.is_value and name in symbols.guessed)}
        cache = TimingCache(self.timing_cache, self.report) if kernel_options.effort else None
        tactics, blobs = _plugin_kernels(backend, described)
        sources: list[Source] = []
        groups: dict[bool, list[Op]] = {}
        for op in (op for op in described if op not in tactics):
            groups.setdefault(in_tf32.get(op, kernel_options.tf32), []).append(op)
        for tf32, ops in groups.items():
            jobs: dict[specs.Spec, Job] = {}
            for op in ops:
                step = described[op]
                work = traffic(step) if step.flops == 0 else step.flops
                job = jobs.setdefault(step.spec, Job(step.spec, next(iter(step_nodes(op)), step.kind), work, False))
                job.each_run |= op.output.phase is Phase.RUN
            own, workspace = replace(kernel_options, tf32=tf32), self.options.workspace
            selector = Selector(backend, self.device, own, points, known, workspace, cache, self.report, self.progress)
            selected = selector.select([jobs[described[op].spec] for op in ops])
            kernels = selector.kernels
            if kernel_options.effort and self.device.shares_host_memory:
                kernels = Kernels(backend, self.progress)
                selected = _compiled_alone(selected, jobs, kernels)
            tactics.update((op, selected[described[op].spec]) for op in ops)
            blobs |= kernels.blobs
            sources += [one.source for made in _winners(selected, jobs).values() for one in made.launches if one.source]
        return tactics, blobs, sources

    def _summarize(self, plan: Plan, opt: Values, nodes: int) -> None:
        report, steps = self.report, plan.steps()
        report.nodes, report.steps = nodes, dict(Counter(step.kind for step in steps))
        report.fused_steps = sum(len(step.nodes) > 1 for step in steps)
        report.tactics = dict(Counter(step.tactic_at(opt).family for step in steps))
        if plan.tuned_on and (limits := roofline(self.device, self.options.uses_tf32)):
            report.slow_steps += [entry for entry in slow_steps(plan, opt, limits) if entry not in report.slow_steps]
        report.weight_bytes = max(report.weight_bytes, sum(plan.buffers[n].nbytes(opt) for n in plan.setup.results))
        for segment in plan.segments()[1:]:
            with contextlib.suppress(Unmet):  # Sizes found at run time are only guessed here.
                report.arena_bytes = max(report.arena_bytes, Layout(plan, segment, opt).arena_bytes)
        if hosted := [item.nodes[-1] for item in plans.nested(plan.body.items) if isinstance(item, plans.HostStep)]:
            report.steps["host"] = len(hosted)
            report.fall_back(f"These nodes run as Python on the host: {', '.join(map(repr, hosted))}.", Cause.HOST_STEP)


def _tf32_choices(policy: Policy, pinned: Mapping[str, str], graph: Graph, is_allowed: bool) -> dict[Op, bool]:
    """Whether a contraction may use TF32, for those that a pin or a need for digits decides."""
    found = dict.fromkeys(policy.exact, False)
    for op in (op for op in graph.all_ops() if isinstance(op, (Contraction, RecurrentLayer))):
        if asked := {pinned[node] for node in op.nodes if node in pinned}:
            found[op] = "fp32" not in asked and (is_allowed or "tf32" in asked)
    return found


def _winners(
    selected: Mapping[specs.Spec, tuple[Tactic, ...]], jobs: Mapping[specs.Spec, Job]
) -> dict[tuple[specs.Spec, str], Implementation]:
    return {
        (spec, tactic.name): implementation
        for spec, tactics in selected.items()
        for tactic in tactics
        if (implementation := jobs[spec].implementations[tactic.name])
    }


def _compiled_alone(
    selected: Mapping[specs.Spec, tuple[Tactic, ...]], jobs: Mapping[specs.Spec, Job], kernels: Kernels
) -> dict[specs.Spec, tuple[Tactic, ...]]:
    """The CPU's kernels share libraries, whose bytes must not depend on which losers were timed beside them."""
    winners = _winners(selected, jobs)
    kernels.require(winners.values())
    return {
        spec: tuple(replace(tactic, launches=kernels.launches(winners[spec, tactic.name])) for tactic in tactics)
        for spec, tactics in selected.items()
    }


def _plugin_kernels(
    backend: Backend, described: Mapping[Op, Described]
) -> tuple[dict[Op, tuple[Tactic, ...]], dict[str, bytes]]:
    launches = [op for op in described if isinstance(op, Launch)]
    if not launches:
        return {}, {}
    from tactica.plugins.kernels import PluginKernels

    kernels = PluginKernels(backend)
    return {op: (kernels.tactic(op, described[op].tensors),) for op in launches}, kernels.blobs


def _describe_all(graph: Graph, hint: Values) -> dict[Op, Described]:
    kinds = LoopNest, LoopGroup, Contraction, Scatter, Primitive, RecurrentLayer
    return {op: describe(op, hint) for op in graph.all_ops() if isinstance(op, kinds)}
