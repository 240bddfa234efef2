"""A plan as text, for those who look into a build."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tactica.ir.constraints import Constraint

from .plan import Block, Branch, HostStep, Item, Plan, Repeat, Segment, Step


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _buffers(numbers: Iterable[int]) -> str:
    return ", ".join(f"@{number}" for number in numbers)


def _step(step: Step, note: str = "") -> Iterator[str]:
    written, read = _buffers(step.buffers[: step.written]), _buffers(step.buffers[step.written :])
    yield f"{written} = {step.kind}({read}){note}  # {', '.join(map(repr, step.nodes))}"
    for tactic in step.tactics:
        guard = " and ".join(repr(condition) for condition in tactic.guard if condition != 1)
        scratch = f", with scratch bytes {list(tactic.scratch)}" if tactic.scratch else ""
        yield f"  {tactic.name}{f' if {guard}' if guard else ''}{scratch}"
        yield from (f"    {launch!r}" for launch in tactic.launches)


def _constraints(needs: Iterable[Constraint]) -> Iterator[str]:
    return (f"{'assume' if need.assumed else 'require'} {need.condition}  # {need.node}" for need in needs)


def _segment(segment: Segment) -> Iterator[str]:
    yield from _constraints(segment.constraints)
    for step in segment.shape_steps:
        yield from _step(step, " once a shape")
    for step in segment.steps:
        yield from _step(step)


def _item(item: Item) -> Iterator[str]:
    if isinstance(item, Segment):
        yield "segment"
        yield from _indented(_segment(item))
    elif isinstance(item, HostStep):
        yield f"{_buffers(item.outputs)} = host {item.function}({_buffers(item.arguments)})"
    elif isinstance(item, Branch):
        yield f"{_buffers(item.outputs)} = if {item.condition}"
        yield from _indented((*_block("then", item.then), *_block("else", item.otherwise)))
    elif isinstance(item, Repeat):
        trips = f"{item.counter} < {item.limit}, first if {item.going_first}, again if {item.going_next}"
        yield f"{_buffers(item.outputs)} = repeat({_buffers(item.initial)}) while {trips}"
        yield from _indented(_block("body", item.body))
    else:
        yield repr(item)


def _block(name: str, block: Block) -> Iterator[str]:
    yield f"{name}({_buffers(block.inputs)})"
    for item in block.items:
        yield from _indented(_item(item))
    yield f"  return {_buffers(block.outputs)}"


def show(plan: Plan) -> str:
    symbols = (f"{name} = {str(origin)!r}" for name, origin in plan.origins.items())
    buffers = (f"@{at}: {b.dtype}{list(b.shape)} {b.name!r}" for at, b in enumerate(plan.buffers))
    return "\n".join([
        "symbols", *_indented(symbols),
        "buffers", *_indented(buffers),
        *(f"state @{one.buffer}, of length {one.length} after a run" for one in plan.state),
        *(f"on the device, {line}" for line in _constraints(plan.reported)),
        "at load", *_indented(_segment(plan.setup)),
        *_block("run", plan.body),
    ])  # fmt: skip
