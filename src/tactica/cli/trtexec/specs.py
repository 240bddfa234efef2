"""Flags that give something by name: shapes, types, files and pools."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import tactica
from tactica import trt
from tactica.cli.shapes import Dims, cuts, named_items, parse_dims, parse_size
from tactica.errors import UsageError

_Value = TypeVar("_Value")
MIB = 1 << 20
TYPES = {
    "fp32": trt.float32,
    "fp16": trt.float16,
    "bf16": trt.bfloat16,
    "fp8": trt.fp8,
    "int8": trt.int8,
    "int32": trt.int32,
    "int64": trt.int64,
    "uint8": trt.uint8,
    "bool": trt.bool,
}
_POOLS = ("workspace", "dlasram", "dlalocaldram", "dlaglobaldram", "tacticsharedmem")


def matched(given: Mapping[str, _Value], names: Collection[str], option: str, kind: str) -> dict[str, _Value]:
    """A `*` stands for any text. A name in full comes first, and then the pattern with the most letters."""
    found = {}
    for pattern in sorted(given, key=lambda pattern: (pattern in names, len(pattern))):
        expression = re.compile(".*".join(map(re.escape, pattern.split("*", 1))), re.DOTALL)
        hits = [pattern] if pattern in names else [name for name in names if expression.fullmatch(name)]
        if not hits:
            listed = ", ".join(map(repr, list(names)[:8])) + (", ..." if len(names) > 8 else "")
            raise tactica.Error(
                f'Cannot find {kind} with name "{pattern}", which --{option} names. There are: {listed}.'
            )
        found.update(dict.fromkeys(hits, given[pattern]))
    return found


def shapes(spec: str | None, option: str) -> dict[str, Dims]:
    """They are signed, since those of a shape tensor are its values."""
    found: dict[str, Dims] = {}
    for name, text in named_items(spec, f"--{option}"):
        dims = parse_dims(text, f"--{option}", name, signed=True) if text else ()
        if found.setdefault(name, dims) != dims:
            raise UsageError(f"--{option} names {name!r} twice. For several profiles, use --profile=N.")
    return found


def files(spec: str | None, names: Collection[str]) -> dict[str, str]:
    """Names and paths may both hold colons, so an item is cut after the longest name that is an input's."""
    found: dict[str, str] = {}
    for item in filter(str.strip, (spec or "").split(",")):
        if not (ways := cuts(item, ":")):
            raise UsageError(f"--loadInputs is malformed at {item!r}. Write NAME:FILE, with commas between inputs.")
        name, path = next((cut for cut in reversed(ways) if cut[0] in names), ways[0])
        if found.setdefault(name, path) != path:
            raise UsageError(f"--loadInputs names {name!r} twice. Give it one file.")
    return matched(found, names, "loadInputs", "input tensor")


def data_type(text: str, option: str) -> Any:
    if (found := TYPES.get(text.strip().lower())) is None:
        raise UsageError(f"--{option} names the type {text!r}. Use one of {', '.join(TYPES)}.")
    return found


def layer_types(spec: str | None, option: str) -> dict[str, list[Any]]:
    items = named_items(spec, f"--{option}", "Write NODE:TYPE with commas between nodes, such as /head/*:fp32.")
    found: dict[str, list[Any]] = {}
    for name, texts in items:
        types = [data_type(text, option) for text in texts.split("+")]
        if found.setdefault(name, types) != types or (types[1:] and option == "layerPrecisions"):
            raise UsageError(f"--{option} gives {name!r} two types. Give it one.")
    return found


def io_types(spec: str | None, option: str) -> list[Any]:
    """The type of each entry of TYPE:FORMAT[+FORMAT],...; None where it gives only formats."""
    types = []
    for entry in spec.split(",") if spec else ():
        kind, _, formats = entry.strip().rpartition(":")
        if not kind and formats.lower() in TYPES:
            kind, formats = formats, "chw"
        if "chw" not in formats.lower().split("+"):
            raise UsageError(f"--{option} asks for {formats!r}, but tactica takes only row-major tensors. Use chw.")
        types.append(data_type(kind, option) if kind else None)
    return types


def workspace(plain: str | None, pools: str | None) -> tuple[int | None, list[str]]:
    """The bytes, and the other pools that are named."""
    texts, others = {"--workspace": plain}, []
    for pool, size in named_items(pools, "--memPoolSize", "Write workspace:1024, in MiB, or workspace:1G."):
        if pool.lower() not in _POOLS:
            raise UsageError(f"--memPoolSize names the pool {pool!r}. Write workspace:1024, in MiB, or workspace:1G.")
        if pool.lower() == "workspace":
            texts["--memPoolSize"] = size
        else:
            others.append(pool)
    sizes = [parse_size(text, option, MIB) for option, text in texts.items() if text not in (None, "-1") and text]
    return (sizes[-1] if sizes else None), others
