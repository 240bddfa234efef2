"""What a build did, and how far it has got."""

from __future__ import annotations

import enum
import itertools
import logging
from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from tactica.errors import log

if TYPE_CHECKING:
    from tactica.quantize.settings import CalibrationReport

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with the stage, how much of it is done, and how much there is."""


class Cause(enum.Enum):
    """Why the report has an entry."""

    TACTIC_FAILED = enum.auto()
    GENERIC_KERNEL = enum.auto()
    UNTUNED = enum.auto()
    UNFUSED = enum.auto()
    SLOW_STEP = enum.auto()
    HOST_STEP = enum.auto()
    MISSING_TOOL = enum.auto()
    TIMER = enum.auto()
    CACHE = enum.auto()
    PROFILE = enum.auto()
    OTHER = enum.auto()


class Entry(str):
    """A line of the report. It is text for people, and has fields for code."""

    cause: Cause
    node: str | None
    tactic: str | None

    def __new__(
        cls, text: str, cause: Cause = Cause.OTHER, node: str | None = None, tactic: str | None = None
    ) -> Entry:
        made = super().__new__(cls, text)
        made.cause, made.node, made.tactic = cause, node, tactic
        return made


@dataclass
class BuildReport:
    device: str = ""
    toolchain: str = ""
    seconds: float = 0.0
    nodes: int = 0
    steps: dict[str, int] = field(default_factory=dict)
    """How many of each kind there are."""
    fused_steps: int = 0
    """The steps that stand for more than one node."""
    tactics: dict[str, int] = field(default_factory=dict)
    """How many steps each family of tactics won at the opt shape."""
    timed: int = 0
    from_cache: int = 0
    arena_bytes: int = 0
    """At the opt shape."""
    weight_bytes: int = 0
    passed_over: list[Entry] = field(default_factory=list)
    """Each tactic that failed, with its node and the reason."""
    fallbacks: list[Entry] = field(default_factory=list)
    """Whatever makes the engine slower than it could be, or the build less sure."""
    slow_steps: list[Entry] = field(default_factory=list)
    """The steps that take over a tenth of a run on a GPU, at more than five times their floor."""
    kept_wide: list[str] = field(default_factory=list)
    """What float16 might not hold, and why, which therefore stays in float32."""
    targets: list[str] = field(default_factory=list)
    """The other architectures that it was built for."""
    calibration: CalibrationReport | None = None
    logs: InitVar[bool] = True

    def __post_init__(self, logs: bool) -> None:
        self._level = logging.WARNING if logs else logging.DEBUG

    def pass_over(self, tactic: str, node: str, reason: str) -> None:
        if (message := f"{tactic} for {node!r}: {reason}") not in self.passed_over:
            self.passed_over.append(Entry(message, Cause.TACTIC_FAILED, node, tactic))
            log.log(self._level, "Passed over %s", message)

    def fall_back(self, message: str, cause: Cause = Cause.OTHER, node: str | None = None) -> None:
        if message not in self.fallbacks:
            self.fallbacks.append(Entry(message, cause, node))
            log.log(self._level, "%s", message)

    def keep_wide(self, *lines: str) -> None:
        self.kept_wide = list(dict.fromkeys((*self.kept_wide, *lines)))

    def add_target(self, architecture: str, other: BuildReport) -> None:
        """Take in the warnings of a build for another architecture, where they differ from this one's."""
        for entry in (*other.fallbacks, *other.passed_over):
            if entry not in self.fallbacks:
                lead = "Passed over " if entry.cause is Cause.TACTIC_FAILED else ""
                self.fall_back(f"For {architecture}: {lead}{entry}", entry.cause, entry.node)
        self.keep_wide(*other.kept_wide)
        self.targets.append(architecture)


def counter(progress: Progress | None, stage: str, total: int) -> Callable[[], None]:
    """A function to call after each of a stage's items."""
    done = itertools.count()

    def advance() -> None:
        if progress and total:
            progress(stage, next(done), total)

    advance()
    return advance
