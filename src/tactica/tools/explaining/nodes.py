"""Finds the nodes of a model that one of TensorRT's layer names stands for."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import onnx

from tactica.onnx_model import graphs

_FOREIGN = re.compile(r"\{ ?ForeignNode ?\[(.{0,2000}?)(?:\] ?\}|\]?[.)\s]*$)")
_NAMED = (
    re.compile(r"implementation\s*for\s*node (.{1,2000}?)(?:\.\)|\.\s|\.?$)"),
    re.compile(r"Invalid Node - (\S+)"),
    re.compile(r"In node -?\d+ with name: (\S+)"),
    re.compile(r"While parsing node number \d+ \[[^\]]+ -> \"? ?(.{1,500}?)\"?\]"),
    re.compile(r"(?:I[A-Z]\w+Layer) (\S+): "),
    re.compile(r"(?:Internal|Usage) Error \(([^\s(]+): "),
)
# TensorRT names the layers that it adds after a node or tensor of the model, and fused ones after all their parts.
_WRAPPING = re.compile(r"\(Unnamed Layer\*? ?\d+\) ?\[\w+\]\w*|PWN\(|\[\w+\]|[(){}]")
_JOINTS = re.compile(r" \+ | \|\| |, ")


def layer_in(text: str) -> str | None:
    """The layer that a message blames, as TensorRT names it."""
    if found := _FOREIGN.search(text):
        return f"{{ForeignNode[{found[1]}]}}"
    return next((found[1] for pattern in _NAMED if (found := pattern.search(text))), None)


class Finder:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes = graphs.in_order(graph.node)
        self._makers = {name: at for at, node in enumerate(self.nodes) for name in node.output if name}
        readers = {name: at for at, node in reversed(list(enumerate(self.nodes))) for name in graphs.reads(node)}
        inner = {
            name: at
            for at, outer in enumerate(self.nodes)
            for node in graphs.walk([outer])
            for name in (*node.output, node.name)
        }
        named = {node.name: at for at, node in enumerate(self.nodes)}
        # Pasting loses spaces, and wrapping adds them.
        self._places = {"".join(name.split()): at for name, at in (readers | inner | named).items() if name.strip()}

    def _named(self, text: str) -> list[int]:
        parts = [text] if "".join(text.split()) in self._places else _JOINTS.split(text)
        found = (next(self._spellings(part), None) for part in parts)
        return [at for at in found if at is not None]

    def _spellings(self, part: str) -> Iterator[int]:
        bare = "".join(_WRAPPING.sub("", part).split())
        unsuffixed = re.sub(r"_\d+$", "", bare) if "/" in bare else bare
        for name in ("".join(part.split()), bare, bare.removeprefix("node_of_"), unsuffixed):
            if name in self._places:
                yield self._places[name]

    def _reach(self, starts: Sequence[int], ends: Sequence[int]) -> list[int]:
        """The nodes on any path from a start to an end."""
        before = graphs.in_order(self.nodes, (name for at in ends for name in self.nodes[at].output))
        first = {id(self.nodes[at]) for at in starts}
        return [self._makers[name] for name in graphs.downstream(before, lambda node: id(node) in first)]

    def find(self, layer: str) -> tuple[list[onnx.NodeProto], str | None]:
        """The nodes in order, and what is in doubt about them."""
        foreign = _FOREIGN.search(layer)
        text = foreign[1] if foreign else layer
        first, dots, last = text.partition("...")
        if not dots or "".join(text.split()) in self._places:
            found = self._named(text)
            doubt = None if found else f"The model has no node named {text!r}. Is it the model that the log is of?"
            return [self.nodes[at] for at in sorted(set(found))], doubt
        starts, ends = self._named(first), self._named(last)
        if not starts or not ends:
            lost = " or ".join(repr(name) for name, found in ((first, starts), (last, ends)) if not found)
            remark = "only the other end is shown" if starts or ends else "it may not be the model that the log is of"
            return [self.nodes[at] for at in sorted({*starts, *ends})], f"The model has no node named {lost}: {remark}."
        on_paths = {*self._reach(starts, ends), *self._reach(ends, starts)}
        low, high = min(*starts, *ends), max(*starts, *ends)
        if not on_paths:
            doubt = "No path joins the two ends, so the nodes shown are those between them in the file."
            return self.nodes[low : high + 1], doubt
        doubt = "TensorRT names only the two ends. Nodes that feed those shown may be in the group too."
        return [self.nodes[at] for at in sorted({*on_paths, *starts, *ends})], doubt if high > low else None
