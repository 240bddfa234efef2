"""The options of the build that a log records, and the tactica command that has the same ones."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tactica.text import path_word, shell_words

Shapes: TypeAlias = dict[str, tuple[int, ...]]
Ranges: TypeAlias = dict[str, tuple[tuple[int, ...], ...]]

_MIB = 1 << 20
_DIMS = r"\d{1,18}(?:x\d{1,18})*"
_COMMAND = re.compile(r"\btrtexec(?:\.exe)?[\"']?\s+(--.*)")
_FLAG = re.compile(r"(?:^|\s)--(\w+)(?:=(.*?))?(?=\s+--\w|\s+\d?[|>]|\s*$)")
_ECHO = re.compile(r"\[I\] ([A-Za-z][\w ]*?(?: \(profile \d+\))?): *(.*)")
_SIZE = re.compile(r"(\d{1,20}(?:\.\d*)?(?:e\+\d\d)?) ?([BKMG]?)", re.IGNORECASE)
_VERSION = re.compile(r"TensorRT v(\d{4,6})\]|TensorRT version: (\d[\d.]*)")
_DEEPSTREAM_ENGINE = re.compile(r"([^\s:]+?)_b(\d{1,6})_(?:gpu(\d{1,3})|dla\d+)_(fp32|fp16|int8|best)\.engine")
_PARSER_INPUT = re.compile(r"Input filename: +(.+)")
_SAME_MEANING = {"Model": "onnx", "Save engine": "saveEngine", "Device": "device"}
_NOT_CARRIED = {
    "plugins": "TensorRT's plugin libraries do not load in tactica.",
    "useDLACore": "tactica does not use the DLA, so the command builds for the GPU.",
    "int8": "INT8 is left out of the command, since it needs calibration.",
    "fp8": "FP8 is left out of the command, since it needs calibration.",
    "layerPrecisions": "Per-layer precisions are left out of the command; `tactica exec` takes trtexec's own flags.",
    "inputIOFormats": "Input formats are left out of the command: inputs keep the model's types.",
    "outputIOFormats": "Output formats are left out of the command: outputs keep the model's types.",
}
_MOST_PROFILES = 64
_MOST_INPUTS = 1024


def _shapes(spec: str) -> Shapes:
    items = (re.fullmatch(rf"[\s\"']*(.+?)[\"']*:({_DIMS}|scalar)[\s\"']*", item) for item in spec.split(","))
    return {item[1]: _dims(item[2]) for item in items if item}


def _dims(text: str) -> tuple[int, ...]:
    return () if text == "scalar" else tuple(map(int, text.split("x")))


def _bytes(text: str) -> int | None:
    """A size as its writer meant it. A bare number counts MiB."""
    found = _SIZE.match(text.strip())
    return int(float(found[1]) * 1024 ** "BKMG".index(found[2].upper() or "M")) if found else None


def _quoted_name(name: str) -> str:
    return f"'{name}'" if "," in name or name != name.strip() else name


@dataclass
class Settings:
    flags: dict[str, str] = field(default_factory=dict)
    """trtexec's, however the log showed them."""
    profiles: dict[int, dict[str, Shapes]] = field(default_factory=dict)
    """By number, and then by "min", "opt", "max" or, for --shapes, ""."""
    workspace: int | None = None
    version: str | None = None
    batch: int | None = None
    """DeepStream's, which applies to the first axis of every input."""
    _has_command: bool = False

    def read(self, text: str) -> None:
        if "TensorRT v" in text and (found := _VERSION.search(text)):
            tag = found[1]
            parts = () if not tag else (tag[0], tag[1], tag[2:]) if len(tag) < 6 else (tag[:2], tag[2:4], tag[4:])
            self.version = found[2] or ".".join(str(int(part)) for part in parts)
        if "trtexec" in text and (found := _COMMAND.search(text)):
            self._read_command(found[1])
        elif "[I]" in text and (found := _ECHO.search(text)):
            self._read_echo(found[1], found[2].strip())
        elif "Input filename" in text and (found := _PARSER_INPUT.search(text)):
            self.flags.setdefault("onnx", re.sub(r"\s+ONNX IR version.*", "", found[1]).strip())
        elif ".engine" in text and (found := _DEEPSTREAM_ENGINE.search(text[-2048:])):
            if found[1].endswith(".onnx"):
                self.flags.setdefault("onnx", found[1])
            self.batch = int(found[2])
            self.flags.update({found[4]: "", "device": found[3] or "0"})

    def _read_command(self, arguments: str) -> None:
        number, self._has_command = 0, True
        for name, written in _FLAG.findall(arguments):
            value = written.strip().strip("\"'") if not name.lower().endswith("shapes") else written
            if name == "profile" and value.isdecimal():
                number = int(value[:9]) % _MOST_PROFILES
            elif name in ("minShapes", "optShapes", "maxShapes", "shapes"):
                self.profiles.setdefault(number, {})[name[: -len("shapes")]] = _shapes(value)
            elif name == "workspace":
                self.workspace = _bytes(value)
            elif name == "memPoolSize":
                self._read_pools(value)
            elif len(self.flags) < _MOST_INPUTS:
                self.flags["plugins" if name.endswith("Plugins") else name] = value

    def _read_pools(self, pools: str) -> None:
        if found := re.search(r"workspace: ?([^,]+)", pools):
            self.workspace = _bytes(found[1])

    def _read_echo(self, label: str, value: str) -> None:
        if label in _SAME_MEANING and value:
            self.flags.setdefault(_SAME_MEANING[label], value)
        elif label == "Workspace" and self.workspace is None:
            self.workspace = None if self._has_command or value.startswith("16 ") else _bytes(value)
        elif self._has_command:  # The command says the rest, and says it better.
            return
        elif label == "Memory Pools":
            self._read_pools(value)
        elif label == "Precision":
            self.flags.update(dict.fromkeys(re.findall(r"fp16|bf16|int8|fp8", value.lower()), ""))
        elif label == "BuilderOptimizationLevel" and value not in ("", "-1"):
            self.flags["builderOptimizationLevel"] = value
        elif label.startswith("Input build shape"):
            number = re.search(r"\d{1,9}", label)
            if found := re.fullmatch(rf"(.+)=({_DIMS})\+({_DIMS})\+({_DIMS})", value):
                profile = self.profiles.setdefault(int(number[0]) % _MOST_PROFILES if number else 0, {})
                for point, dims in zip(("min", "opt", "max"), found.groups()[1:], strict=True):
                    if len(shapes := profile.setdefault(point, {})) < _MOST_INPUTS:
                        shapes[found[1]] = _dims(dims)

    def ranges(self) -> list[Ranges]:
        """Profiles as `tactica.build` takes them, with what is missing filled in as trtexec does."""
        result = []
        for _, given in sorted(self.profiles.items()):
            profile: Ranges = {}
            for name in dict.fromkeys(name for shapes in given.values() for name in shapes):
                at = {point: shapes[name] for point, shapes in given.items() if name in shapes}
                best = next(at[point] for point in ("opt", "max", "min", "") if point in at)
                profile[name] = at.get("min", best), best, at.get("max", best)
            result.append(profile)
        return [profile for profile in result if profile]

    def left_out(self) -> list[str]:
        flags = {*self.flags, *(["int8"] if "best" in self.flags else [])}
        return [note for flag, note in _NOT_CARRIED.items() if flag in flags]


def profile_words(ranges: Mapping[str, Sequence[Sequence[int]]], suffix: str = "") -> list[str]:
    """A profile as tactica's options."""
    words = []
    for at, option in enumerate(("--min", "--opt", "--max") if ranges else ()):
        items = (f"{_quoted_name(name)}:{'x'.join(map(str, three[at])) or 'scalar'}" for name, three in ranges.items())
        words += [option + suffix, ",".join(items)]
    return words


def build_command(settings: Settings, model: str | None, profiles: list[Ranges]) -> str:
    flags = settings.flags
    model = model or flags.get("onnx") or "model.onnx"
    words = ["tactica", "build", path_word(model)]
    if output := flags.get("saveEngine"):
        words += ["--output", os.path.splitext(output)[0] + ".tactica.engine"]  # TensorRT's own stays in use.
    words += [word for profile in profiles for word in profile_words(profile)]
    narrow = "fp16" if flags.keys() & {"fp16", "best", "int8"} else "bf16" if "bf16" in flags else None
    if precision := narrow or ("fp32" if "noTF32" in flags else None):
        words += ["--precision", precision, *["--no-tf32"] * bool(narrow and "noTF32" in flags)]
    if (size := settings.workspace) is not None:
        words += ["--workspace", f"{size // _MIB}M" if size and size % _MIB == 0 else str(size)]
    if (level := flags.get("builderOptimizationLevel", "")) in tuple("012345"):
        words += ["--effort", level]
    if (ordinal := flags.get("device", "0")).isdecimal() and ordinal.strip("0"):
        words += ["--device", f"cuda:{ordinal}"]
    return shell_words(words)
