"""Weighs a log's messages, and picks the one that explains its failure."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from . import rules
from .nodes import layer_in
from .records import Record
from .rules import Phrases, Rule, Strength, squashed
from .settings import Settings

_FAILURES = Phrases(rules.FAILURES)
_TURNS = Phrases({"success": rules.SUCCESS, "attempt": rules.NEW_ATTEMPT})
_VARYING = re.compile(r"\d(?:\d:\d\d:\d\d\]|\d/\d\d/|\d\d+(?![\dx])|(?<=\b0)x\w+)")
"""What no rule mentions. Without it most messages repeat, and are matched once."""
_SAYS_ERROR = re.compile(
    r"Error Code|Error\[|Assertion.*failed|Error:(?<=\wError:)|Exception:|RuntimeError|ERROR\]|\[E:|\[!\]"
    r"|\[(?:error|fatal)\]|^[EF]\d{4} |Parameter check failed|(?i:\berror:)|#assertion|EP Error|what\(\):"
)
_NEAR = 12
"""How many lines before a failure a mere warning may still be its cause."""
_FAR = 400
_MOST_KEPT = 3
_LONGEST_TEXT = 1200


@dataclass(frozen=True)
class Evidence:
    line: int
    text: str


@dataclass
class Sighting:
    rule: Rule
    kind: str
    """"error", "tactic" for a reason to pass one over, or "warning"."""
    evidence: list[Evidence] = field(default_factory=list)


@dataclass
class Attempt:
    """One try at building or loading. A log may hold several."""

    settings: Settings
    sightings: dict[tuple[int, str], Sighting] = field(default_factory=dict)
    failures: dict[str, list[Evidence]] = field(default_factory=dict)
    layers: dict[str | None, str] = field(default_factory=dict)
    """The first layer that each kind of failure names, and under None that of any other error."""
    first_error: Evidence | None = None
    passed: bool = False

    @property
    def failed(self) -> bool:
        return not self.passed and bool(self.failures or self.first_error)

    @property
    def failure(self) -> str | None:
        return next((what for what in rules.FAILURES if what in self.failures), None)


class _Matches(NamedTuple):
    rule: Rule | None
    failure: str | None
    turn: str | None
    """"attempt" where one starts, and "success" where one ends well."""
    skips: bool
    phrased: Rule | None
    """The rule by phrases alone."""


@functools.lru_cache(maxsize=1024)
def _matches(text: str) -> _Matches:
    bare, (phrased, rule) = squashed(text), rules.rule_for(text)
    return _Matches(rule, _FAILURES.find(bare), _TURNS.find(bare), "skippingtactic" in bare, phrased)


def _evidence(record: Record, at: int, found: object) -> Evidence:
    """The one line that holds what was found, or else the whole message."""
    whole = Evidence(record.lines[0][0], record.text)
    alone = (Evidence(n, line.strip()) for n, line in record.lines if _matches(line)[at] == found)
    # A line that starts the message, or leaves a bracket open, may go on in the next.
    chosen = whole if len(record.lines) == 1 else next(alone, whole)
    chosen = whole if chosen.line == whole.line or chosen.text.count("(") != chosen.text.count(")") else chosen
    return chosen if len(chosen.text) <= _LONGEST_TEXT else Evidence(chosen.line, _around(chosen.text, at, found))


def _around(text: str, at: int, found: object) -> str:
    parts = (text[start : start + _LONGEST_TEXT] for start in range(0, len(text), _LONGEST_TEXT // 2))
    part = next((part for part in parts if _matches(part)[at] == found), text[:_LONGEST_TEXT])
    return ("" if text.startswith(part) else "... ") + part + ("" if text.endswith(part) else " ...")


def _note(attempt: Attempt, record: Record, text: str, matches: _Matches) -> None:
    rule, failure, _, skips, phrased = matches
    is_error = not skips and (record.level == "E" or (not record.level and bool(failure or _SAYS_ERROR.search(text))))
    if is_error and attempt.first_error is None and not text.startswith("Traceback"):
        attempt.first_error = Evidence(record.lines[0][0], text[:_LONGEST_TEXT])
    if (is_error or failure) and failure not in attempt.layers and (layer := layer_in(text)):
        attempt.layers[failure] = layer
    if failure and record.level in ("E", "W", ""):
        attempt.passed = False
        if len(kept := attempt.failures.setdefault(failure, [])) < _MOST_KEPT:
            kept.append(_evidence(record, 1, failure))
    # Words alone would make causes of harmless warnings, and of the messages that only say that something failed.
    states_failure = failure and not _SAYS_ERROR.search(text)
    if rule and not rule.explains and not skips and (not is_error or states_failure):
        rule = phrased
    if rule is None:
        return
    if skips or rule.background or (rule.about_tactic and record.level not in ("E", "")):
        kind = "tactic"
    else:
        kind = "error" if record.level in ("E", "") else "warning"
    seen = attempt.sightings.setdefault((id(rule), kind), Sighting(rule, kind))
    if kind != "error":  # The last reasons matter most, and the first errors.
        del seen.evidence[: 1 - _MOST_KEPT]
    if len(seen.evidence) < _MOST_KEPT:
        seen.evidence.append(_evidence(record, 0, rule))


def scan(records: Iterable[Record]) -> tuple[Attempt, Attempt | None]:
    """The last attempt, and the last one before it that failed."""
    attempt, earlier = Attempt(Settings()), None
    for record in records:
        text = record.text
        matches = _matches(_VARYING.sub("", text))
        failure, turn = matches.failure, matches.turn
        if turn == "attempt":
            earlier = attempt if attempt.failed else earlier
            attempt = Attempt(Settings() if "RUNNING" in text else attempt.settings)
        elif turn == "success" and not failure:
            attempt = Attempt(attempt.settings, passed=True) if "PASSED" in text or not attempt.failed else attempt
        attempt.settings.read(text)
        _note(attempt, record, text, matches)
        if attempt.first_error:
            attempt.passed = False
    return attempt, earlier


@dataclass(frozen=True)
class Verdict:
    sighting: Sighting
    strength: Strength


def _last_reason(reasons: list[Sighting]) -> Sighting | None:
    """Why the last tactic was passed over. One reason is often told in several lines, the first the most exact."""
    specific = [seen for seen in reasons if not seen.rule.background] or reasons
    last = max((seen.evidence[-1].line for seen in specific), default=0)
    recent = (seen for seen in specific if seen.evidence[-1].line >= last - 1)
    return min(recent, key=lambda seen: rules.RULES.index(seen.rule), default=None)


def weigh(attempt: Attempt) -> Verdict | None:
    """An error that states its cause comes first; then why the last tactic was skipped; then anything else."""
    by_kind: dict[str, list[Sighting]] = {"error": [], "tactic": [], "warning": []}
    has_no_engine = attempt.failure in rules.NO_ENGINE
    for seen in attempt.sightings.values():
        by_kind[seen.kind] += [] if seen.rule.explains or (seen.rule.follows and has_no_engine) else [seen]
    error = min(by_kind["error"], key=lambda seen: (-seen.rule.strength, seen.evidence[0].line), default=None)
    for seen in attempt.sightings.values():
        if error and seen.rule.explains == error.rule.cause:
            return Verdict(replace(seen, evidence=[seen.evidence[-1], error.evidence[0]]), Strength.SIGN)
    if error and error.rule.strength is Strength.PROOF:
        return Verdict(error, Strength.PROOF)
    failure, reason = attempt.failure, _last_reason(by_kind["tactic"])
    if (
        reason
        and failure == rules.NO_IMPLEMENTATION
        and not (error and (reason.rule.cause == "unknown" or reason.rule.background))
    ):
        stale = attempt.failures[failure][0].line - reason.evidence[-1].line > _FAR
        return Verdict(reason, Strength.HINT if stale else reason.rule.strength)
    if error:
        return Verdict(error, error.rule.strength)
    starts = [found[0].line for found in attempt.failures.values()]
    near = [s for s in by_kind["warning"] if not starts or any(0 <= n - s.evidence[-1].line <= _NEAR for n in starts)]
    if warning := max(near, key=lambda seen: seen.rule.strength, default=None):
        return Verdict(warning, min(warning.rule.strength, Strength.SIGN) if starts else Strength.HINT)
    return Verdict(reason, Strength.HINT) if reason and not (attempt.failed or reason.rule.background) else None
