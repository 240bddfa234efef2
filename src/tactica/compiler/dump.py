"""Writes out the stages of a build, for those who look into it."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from tactica.backends.tactics import Source
from tactica.errors import os_errors
from tactica.ir import printer as graph_printer
from tactica.ir.graph import Graph
from tactica.plan import printer as plan_printer
from tactica.plan.plan import Plan

_SUFFIXES = {"cuda": "cu", "c": "c"}


class Dump:
    """One plan's files. They go in a new folder, so that they never replace or mix with others."""

    def __init__(self, folder: str | os.PathLike[str], architecture: str) -> None:
        self._parent = Path(folder).expanduser()
        self._graphs = itertools.count()
        self._blocks: dict[Graph, int] = {}
        self._reporting = partial(os_errors, f"cannot dump into {str(self._parent)!r}", remedy="Name another folder.")
        with self._reporting():
            self._parent.mkdir(parents=True, exist_ok=True)
            for number in itertools.count():
                with contextlib.suppress(FileExistsError):
                    self._folder = self._parent / f"{architecture}-{number}"
                    self._folder.mkdir(0o700)  # Kernels and graphs hold parts of the model.
                    break
            (self._folder / "kernels").mkdir()

    def _write(self, name: str, text: str) -> None:
        with self._reporting():
            (self._folder / name).write_text(text + "\n", encoding="utf-8")

    def graph(self, stage: str, graph: Graph) -> None:
        """The model's graph comes first. The bodies of its branches and loops then go through the passes in turn."""
        block = self._blocks.setdefault(graph, len(self._blocks))
        self._write(
            f"{next(self._graphs):03}-{f'block{block}-' if block else ''}{stage}.txt", graph_printer.show(graph)
        )

    def kernels(self, sources: Iterable[Source]) -> None:
        for source in set(sources):
            self._write(f"kernels/{source.name}.{_SUFFIXES.get(source.language, 'py')}", source.text)

    def plan(self, plan: Plan) -> None:
        self._write("plan.txt", plan_printer.show(plan))
