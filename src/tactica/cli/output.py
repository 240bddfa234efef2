"""What commands print. Results go to stdout; warnings and progress go to stderr.

Names come from models, so nothing here reads markup, and control characters are shown as escapes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tactica.errors import log

if TYPE_CHECKING:
    from rich.console import Console

    from tactica.tools.sizing.typed import NodeInfo

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNBOUNDED_WIDTH = 10_000


def printable(text: object, lines: bool = True) -> str:
    """Text that cannot steer a terminal. Without `lines`, it stays on one line."""
    shown = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))
    return shown if lines else shown.replace("\n", "\\n")


def console(stderr: bool = False) -> Console:
    """A console that takes text as it is. Only a terminal's lines have a limit."""
    from rich.console import Console  # Here, so that --help need not import it.

    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = _UNBOUNDED_WIDTH
    return made


def say(text: object = "", style: str = "", stderr: bool = False) -> None:
    console(stderr).print(printable(text), style=style or None, soft_wrap=True)


def table(headers: Sequence[str] | None, rows: Iterable[Sequence[object]], right: Iterable[int] = ()) -> None:
    """Aligned columns; those numbered in `right` are set to the right."""
    from rich.table import Table
    from rich.text import Text

    cells, right = [[Text(printable(cell, lines=False)) for cell in row] for row in rows], set(right)
    grid = Table(box=None, show_header=headers is not None, pad_edge=False, header_style="bold")
    for at, header in enumerate(headers or [""] * max(map(len, cells), default=0)):
        grid.add_column(Text(printable(header)), justify="right" if at in right else "left", overflow="fold")
    for row in cells:
        grid.add_row(*row)
    screen = console()
    for line in screen.render_lines(grid, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        screen.print(text, soft_wrap=True)


def facts(pairs: Iterable[tuple[str, Sequence[str]]]) -> None:
    """Each label beside its lines. One with no lines is left out."""
    table(None, ((label * (at == 0), line) for label, lines in pairs for at, line in enumerate(lines)))


def heading(title: str, style: str = "bold") -> None:
    say()
    say(title, style)


def section(title: str, lines: Iterable[str], style: str = "bold", mark: str = "") -> None:
    """Nothing, if there are no lines."""
    for at, line in enumerate(lines):
        if at == 0:
            heading(title, style)
        say(f"  {mark}{line}".replace("\n", "\n    "))


def titled_table(title: str, rows: Iterable[Iterable[object]], right: Iterable[int] = ()) -> None:
    """Nothing, if there are no rows."""
    if indented := [["", *row] for row in rows]:
        heading(title)
        table(None, indented, [at + 1 for at in right])


def node_row(node: NodeInfo) -> tuple[str, str, str]:
    inputs, outputs = (", ".join(tensor.form for tensor in side) for side in (node.inputs, node.outputs))
    return node.name, node.operator, f"{inputs} -> {outputs}"


def fields_of(report: Any) -> dict[str, Any]:
    """Those of a dataclass, less any that are kept out of its repr, such as a whole model."""
    return {field.name: getattr(report, field.name) for field in dataclasses.fields(report) if field.repr}


def print_json(document: Any) -> None:
    """It may hold dataclasses and paths."""
    print(
        json.dumps(document, indent=2, default=lambda x: os.fspath(x) if isinstance(x, os.PathLike) else fields_of(x))
    )


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        serious = record.levelno >= logging.WARNING
        label = f"{record.levelname.lower()}: " if serious else ""
        say(label + self.format(record), "yellow" if serious else "dim", stderr=True)


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    """`main` does this around every command."""
    handler, before = _Handler(), log.level
    log.addHandler(handler)
    log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(before)


@contextlib.contextmanager
def progress(quiet: bool = False) -> Iterator[Callable[[str, int, int], None] | None]:
    """Gives a `progress=` for `tactica.build`: a bar on a terminal, and elsewhere a line for each stage."""
    screen = console(stderr=True)
    if quiet:
        yield None
    elif not screen.is_interactive:
        yield _stage_lines()
    else:
        from rich import progress as bars

        columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.MofNCompleteColumn()
        screen.file = sys.stderr  # The bar is about to redirect it, so that warnings appear above the bar.
        with bars.Progress(*columns, bars.TimeElapsedColumn(), console=screen, transient=True) as bar:
            task = bar.add_task("Reading the model", total=None)

            def show(stage: str, done: int, total: int) -> None:
                bar.tasks[0].finished_time = None  # The clock goes on from stage to stage.
                bar.update(task, description=printable(stage), completed=done, total=total)

            yield show


def _stage_lines() -> Callable[[str, int, int], None]:
    last, tenths = "", 0

    def show(stage: str, done: int, total: int) -> None:
        nonlocal last, tenths
        reached = 10 * done // total if total >= 100 else 0
        if stage != last or reached > tenths:
            say(f"{stage}: {done} of {total}" if reached else f"{stage}...", stderr=True)
        last, tenths = stage, reached

    return show
