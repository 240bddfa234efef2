"""Reads what users type for shapes, profiles and sizes: `images:1x3x640x640,mask:1x128`, `256M`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, TypeAlias

from tactica.errors import UsageError

Dims: TypeAlias = tuple[int, ...]
Ranges: TypeAlias = dict[str, tuple[Dims, Dims, Dims]]
Specs: TypeAlias = str | Iterable[str] | None
"""The text of an option, or its texts if it may be repeated."""

_QUOTES = {"'": "'", '"': '"', "\u2018": "\u2019", "\u201c": "\u201d"}
_QUOTED = "|".join(f"{opening}[^{closing}]*{closing}" for opening, closing in _QUOTES.items())
_NEXT_ITEM = rf"(?= \s*(?:{_QUOTED}) | (?!\s*\d+\s*;) [^,]*[:=] )"
# A comma may stand between dims or between items. It ends an item only if a name and a colon follow it.
_ITEM = re.compile(
    rf"""\s* (?P<name> {_QUOTED} | [^,]*? ) \s* [:=] \s*
    (?: (?P<bracketed> \[ [^]]* \] | \( [^)]* \) ) (?: \s*[,;] | \s | $ )
      | (?P<bare> [^,;:=]* (?: , [^,;:=]+ )*? ) (?: [,;]?\s*$ | ; | ,{_NEXT_ITEM} ) )\s*""",
    re.VERBOSE,
)
_TIMES = re.compile("[xX*\u00d7]")
_DIM_NAME = re.compile(r"[^\W\d][\w.]*")
_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*(?:([KMGT])(?:i?B|i)?|(B))?", re.IGNORECASE)
_EXAMPLE = "Write NAME:DIMS, such as images:1x3x640x640,mask:1x640 or images:[1,3,640,640]."


def unquoted(text: str) -> str:
    """Without the space around it and then one pair of quotes, which some shells leave in."""
    text = text.strip()
    return text[1:-1] if len(text) > 1 and _QUOTES.get(text[0]) == text[-1] else text


def cuts(text: str, mark: str) -> list[tuple[str, str]]:
    """Each way to read NAME, the mark and VALUE, where both may hold the mark too."""
    return [(unquoted(text[:at]), unquoted(text[at + 1 :])) for at, letter in enumerate(text) if letter == mark]


def named_items(specs: Specs, option: str, example: str = _EXAMPLE) -> Iterator[tuple[str, str]]:
    """Each (name, value) of `name:value,name:value`.

    A name ends at the item's last colon, so `input:0:1x3` names `input:0`. Quotes let it hold commas and spaces too.
    """
    for spec in [specs] if isinstance(specs, str) else specs or ():
        rest = spec.strip()
        if rest[:1] in _QUOTES and rest.find(_QUOTES[rest[0]], 1) == len(rest) - 1:
            rest = unquoted(rest)
        if not rest:
            raise UsageError(f"{option} is empty. {example}")
        at = 0
        while at < len(rest):
            item = _ITEM.match(rest, at)
            if not (item and (name := unquoted(item["name"]))):
                raise UsageError(f"{option} {spec!r} is malformed at {rest[at:]!r}. {example}")
            yield name, (item["bracketed"] or item["bare"]).strip()
            at = item.end()


def parse_dims(text: str, option: str, name: str, signed: bool = False, named: bool = False) -> tuple[Any, ...]:
    """`1x3x8`, `1,3,8`, `[1, 3, 8]`, or `scalar` for no dims. With `named`, a dim in brackets may be a name."""
    bracketed = text[:1] + text[-1:] in ("[]", "()")
    inner = text[1:-1].strip().removesuffix(",") if bracketed else text
    if inner.lower() == "scalar" or (bracketed and not inner):
        return ()
    is_list = "," in inner or (named and bracketed)
    parts = [unquoted(part) for part in (inner.split(",") if is_list else _TIMES.split(inner))]
    for part in parts:
        if not (_INTEGER.fullmatch(part) or (named and bracketed and _DIM_NAME.fullmatch(part))):
            fault = f"{part!r} is not a whole number" if part else "a number is missing"
            raise UsageError(f"{option} gives {text!r} for {name!r}, where {fault}. {_EXAMPLE}")
        if part[0] == "-" and not signed:
            raise UsageError(
                f"{option} gives {text!r} for {name!r}, but a size cannot be negative. Give the real size."
            )
    return tuple(int(part) if _INTEGER.fullmatch(part) else part for part in parts)


def _mentions(specs: Specs, option: str, signed: bool) -> dict[str, list[Dims]]:
    found: dict[str, list[Dims]] = {}
    for name, text in named_items(specs, option):
        found.setdefault(name, []).append(parse_dims(text, option, name, signed))
    return found


def parse_shapes(specs: Specs) -> dict[str, Dims]:
    """One shape by name."""
    found = _mentions(specs, "--shape", signed=False)
    if twice := [name for name, shapes in found.items() if len(set(shapes)) > 1]:
        raise UsageError(f"--shape names {twice[0]!r} more than once. Give it one shape.")
    return {name: shapes[0] for name, shapes in found.items()}


def _spread(shapes: list[Dims], count: int, option: str, name: str, what: str) -> list[Dims]:
    if 1 < len(shapes) < count:
        raise UsageError(
            f"{option} names {name!r} {len(shapes)} times, but there are {count} {what}. "
            "Name it once for each, or once for all."
        )
    return shapes * count if len(shapes) == 1 else shapes


def parse_shape_sets(specs: Specs) -> list[dict[str, Dims]]:
    """At least one set. An input's second mention is for the second set, and a single mention is for all."""
    found = _mentions(specs, "--shape", signed=False)
    count = max(map(len, found.values()), default=1)
    spread = {name: _spread(shapes, count, "--shape", name, "sets of shapes") for name, shapes in found.items()}
    return [{name: shapes[at] for name, shapes in spread.items()} for at in range(count)]


def parse_profiles(
    low: Specs,
    best: Specs,
    high: Specs,
    options: tuple[str, str, str] = ("--min", "--opt", "--max"),
    signed: bool = False,
) -> list[Ranges]:
    """Profiles for `tactica.build`; none if nothing was given.

    An input's second mention in an option is for the second profile, and a single mention is for all of them.
    A missing min or max is the opt, and a missing opt is the max. One number with no min or opt leaves those None.
    """
    given = [_mentions(specs, option, signed) for specs, option in zip((low, best, high), options, strict=True)]
    count = max((len(shapes) for by_name in given for shapes in by_name.values()), default=0)
    profiles: list[dict[str, Any]] = [{} for _ in range(count)]
    for name in dict.fromkeys(name for by_name in given for name in by_name):
        pairs = zip(given, options, strict=True)
        lows, bests, highs = (
            _spread(by_name.get(name, []), count, option, name, "profiles") for by_name, option in pairs
        )
        if not (bests or lows or signed) and all(len(shape) == 1 for shape in highs):  # It may be a dim's name.
            for profile, shape in zip(profiles, highs, strict=True):
                profile[name] = None, None, shape
            continue
        if not bests and not (lows and highs):
            has, lacks = (options[0], options[2]) if lows else (options[2], options[0])
            raise UsageError(f"{name!r} has {has} alone. Give it {options[1]} or {lacks} too.")
        bests = bests or highs
        for at, profile in enumerate(profiles):
            profile[name] = (lows or bests)[at], bests[at], (highs or bests)[at]
    return profiles


def parse_size(text: str, option: str, unit: int = 1) -> int:
    """The bytes of `256M`, `1.5GiB` or `4096`. K, M, G and T are powers of 1024; a bare number counts `unit`s."""
    match = _SIZE.fullmatch(unquoted(text))
    if match is None:
        raise UsageError(f"{option} {text!r} is not a size. Write a number with K, M or G after it, such as 256M.")
    number, prefix, plain = match.groups()
    scale = 1024 ** ("KMGT".index(prefix.upper()) + 1) if prefix else 1 if plain else unit
    if scale == 1 and not number.isdigit():
        raise UsageError(f"{option} {text!r} is not a whole number of bytes. Add a unit, such as {number}G.")
    return int(Decimal(number) * scale)
