"""The flags of trtexec 8, 10 and 11, and what becomes of each."""

from __future__ import annotations

import difflib
import math
import re
import textwrap
from collections.abc import Collection, Sequence

from tactica.cli.shapes import unquoted
from tactica.errors import UsageError

HONOURED: dict[str, dict[str, str]] = {
    "Model": {
        "onnx=FILE": "The model, whatever its name",
        "loadEngine=FILE": "A tactica engine to run",
        "saveEngine=FILE": "Where to write the engine",
        "refitFromOnnx=FILE": "Give the engine this model's weights",
        "plugins=FILE.py": "A file of tactica plugins; it may be repeated. A library is not loaded",
    },
    "Build": {
        "minShapes=SPEC": "NAME:1x3x8x8,NAME:...; for a shape tensor, its values",
        "optShapes=SPEC": "The shapes to tune for",
        "maxShapes=SPEC": "The greatest shapes",
        "profile=N": "The shapes that follow are those of profile N",
        "fp16": "Permit float16",
        "bf16": "Permit bfloat16",
        "int8": "Permit INT8, given Q/DQ nodes or --calib",
        "fp8": "Permit FP8, given Q/DQ nodes or --calib",
        "best": "--int8 and --fp16",
        "noTF32": "Keep every bit of float32",
        "stronglyTyped": "Keep the model's own types",
        "calib=FILE": "A calibration cache, TensorRT's or tactica's",
        "precisionConstraints=MODE": "none, prefer or obey",
        "layerPrecisions=SPEC": "NODE:fp32,...; a name may hold a *",
        "layerOutputTypes=SPEC": "NODE:fp32[+fp32],...",
        "inputIOFormats=SPEC": "TYPE:chw, once or for each input",
        "outputIOFormats=SPEC": "TYPE:chw, once or for each output",
        "workspace=MIB": "The scratch memory that one tactic may use",
        "memPoolSize=SPEC": "workspace:SIZE, in MiB or with K, M or G",
        "builderOptimizationLevel=N": "From 0, which times nothing, to 5",
        "timingCacheFile=FILE": "Read if it exists, then written",
        "noBuilderCache": "Use no timing cache",
        "errorOnTimingCacheMiss": "Fail if anything had to be timed",
        "profilingVerbosity=LEVEL": "layer_names_only, detailed or none",
        "skipInference": "Stop after the build",
    },
    "Inference": {
        "device=N": "The GPU",
        "shapes=SPEC": "The shapes to run at; the opt shapes by default",
        "useProfile=N": "The profile to run in",
        "loadInputs=SPEC": "NAME:FILE,...; raw elements, as NumPy's tofile writes them",
        "iterations=N": "Run at least N times (10)",
        "duration=S": "Run for at least S seconds (3); -1 runs until Ctrl-C",
        "warmUp=MS": "Run for this long before timing (200)",
        "sleepTime=MS": "Wait before the first run",
        "idleTime=MS": "Wait between runs",
        "infStreams=N": "Run N contexts at once",
        "threads": "Give each stream a thread",
        "noDataTransfers": "Leave out the copies to and from the GPU",
        "includeDataTransfers": "Time the copies too (the default)",
        "exposeDMA": "Do not overlap copies with runs",
        "separateProfileRun": "Profile apart from timing (always so)",
        "useCudaGraph": "Replay a CUDA graph (always so)",
        "timeDeserialize": "Time loading the engine, and stop",
        "timeRefit": "Time a refit, and stop",
    },
    "Reporting": {
        "verbose": "Log every decision",
        "avgRuns=N": "Average the trace over N runs (10)",
        "percentile=LIST": "The percentiles to report (90,95,99)",
        "dumpOutput": "Print the outputs",
        "dumpProfile": "Print each layer's time",
        "dumpLayerInfo": "Print the layers",
        "dumpOptimizationProfile": "Print the profiles",
        "dumpRefit": "Print the weights that a refit can change",
        "dumpRawBindingsToFile": "Write each input and output as a .raw file",
        "exportTimes=FILE": "Write each run's times as JSON",
        "exportOutput=FILE": "Write the outputs as JSON",
        "exportProfile=FILE": "Write each layer's time as JSON",
        "exportLayerInfo=FILE": "Write the layers as JSON",
        "help": "Print this",
    },
}
_OLDER_NAMES = {"buildOnly": "skipInference", "streams": "infStreams", "nvtxMode": "profilingVerbosity", "h": "help"}

_BUILT_IN = "C++ plugins are not loaded. The standard ones are built in, and the build names any operator that is not"
_LIBRARY_FLAGS = ("staticPlugins", "dynamicPlugins", "setPluginsToSerialize")
_WITHOUT_EFFECT = {
    "it only tunes TensorRT": """minTiming= avgTiming= heuristic tacticSources= preview= sparsity= maxAuxStreams=
        maxTactics= tilingOptimizationLevel= l2LimitForTiling= persistentCacheRatio= noCompilationCache directIO
        nativeInstanceNorm ni pluginInstanceNorm pi asyncFileReader tempdir= tempfileControls= allowGPUFallback
        layerDeviceTypes= ignoreParsedPluginLibs monitorMemory allocationStrategy= useSpinWait noSpinWait
        useManagedMemory explicitPrecision distributiveIndependence decomposableAttentions=""",
    "the inputs' shapes decide the batch": "explicitBatch maxBatch= batch=",
    "every engine loads on other GPUs and in later releases": """hardwareCompatibilityLevel= versionCompatible vc
        excludeLeanRuntime useRuntime= leanDLLPath= runtimePlatform=""",
    "every engine can be refitted": "refit",
    "weights always stay in the engine, and on the device": """stripWeights stripAllWeights weightless
        allowWeightStreaming weightStreamingBudget=""",
    "the model's own nodes say which weights have four bits": "int4",
    "no data is calibrated on here": "minShapesCalib= optShapesCalib= maxShapesCalib= calibProfile=",
    _BUILT_IN: " ".join(f"{name}=" for name in _LIBRARY_FLAGS),
    "runs always replay a CUDA graph": "noCudaGraph",
}
_REFUSED = {
    "tactica cannot use the DLA. Leave it out, to build for the GPU": """useDLACore buildDLAStandalone
        enableUInt8AsymmetricQuantizationDLA reportCapabilityDLA adjustForDLA""",
    "tactica has no safety runtime, and is not certified for safety": "safe restricted consistency",
    "tactica reads only ONNX. Convert the model, and pass --onnx": "uff uffInput uffNHWC deploy model output",
    "tactica has no debug tensors. Use `tactica check`, or make the tensor an output": """markDebug saveDebugTensors
        saveAllDebugTensors markUnfusedTensorsAsDebugTensors""",
    "outputs are not compared here. Use `tactica check`": "loadRefOutputs atol rtol",
    "a tactica engine is not tied to a version. Use `tactica inspect`": "getPlanVersionOnly",
}
_PER_PROFILE = ("minShapes", "optShapes", "maxShapes")

_SPELLINGS = [flag for group in HONOURED.values() for flag in group]
_SPELLINGS += [flag for flags in _WITHOUT_EFFECT.values() for flag in flags.split()]
_TAKES_VALUE = {flag.partition("=")[0]: "=" in flag for flag in _SPELLINGS}
_NOTES = {flag.rstrip("="): note for note, flags in _WITHOUT_EFFECT.items() for flag in flags.split()}
_REASONS = {flag: reason for reason, flags in _REFUSED.items() for flag in flags.split()}
# Web pages and word processors turn two hyphens into a dash.
_FLAG = re.compile("(?:-{1,2}|[\u2010-\u2015\u2212]-?)([A-Za-z][A-Za-z0-9_-]*)(?:=(.*))?", re.DOTALL)
_TRUTHS = {
    **dict.fromkeys(("true", "1", "on", "yes", "enable", "enabled"), True),
    **dict.fromkeys(("false", "0", "off", "no", "disable", "disabled"), False),
}
_ALWAYS_ON = ("useCudaGraph", "separateProfileRun")
_OPPOSITES = {"includeDataTransfers": "noDataTransfers"}
_LINE_BREAKS = ("", "\\", "^", "`")


class Flags(dict[str, str]):
    def __init__(self, **values: str) -> None:
        super().__init__(values)
        self.profiles: list[dict[str, str]] = [{}]
        """The shape specs of each profile, by flag."""
        self.off: set[str] = set()
        """The switches that were given as false."""
        self.plugins: list[str] = []
        self.notes: list[str] = []

    def number(self, name: str, default: float, least: float = 0, most: float = 1e9) -> float:
        text = self.get(name)
        try:
            found = default if text is None else float(text)
        except ValueError:
            found = math.nan
        if text is not None and not least <= found <= most:
            raise UsageError(f"--{name} is a number from {least:g} to {most:g}, not {text!r}.")
        return found

    def count(self, name: str, default: int, least: int = 0, most: float = 1e9) -> int:
        found = self.number(name, default, least, most)
        if found != int(found):
            raise UsageError(f"--{name} is a whole number, not {self[name]!r}.")
        return int(found)

    def choice(self, name: str, choices: Collection[str], default: str) -> str:
        found = self.get(name, default).lower()
        if found not in choices:
            raise UsageError(f"--{name} is one of {', '.join(choices)}, not {self[name]!r}.")
        return found


def _unknown(argument: str, name: str | None) -> UsageError:
    if name is None:
        return UsageError(f"Unknown option: {argument}. Write --NAME=VALUE, as in --onnx=model.onnx, with no space.")
    known = {flag.lower(): flag for flag in (*_TAKES_VALUE, *_OLDER_NAMES, *_REASONS)}
    near = difflib.get_close_matches(name.lower(), known, 1)
    advice = f"Did you mean --{known[near[0]]}?" if near else "--help lists the options."
    return UsageError(f"Unknown option: {argument}. {advice}")


def _pairs(arguments: Sequence[str]) -> list[tuple[str, str | None]]:
    # A command pasted from several lines keeps its continuation marks, and one from a page its wide spaces.
    words = [word for argument in arguments for word in re.split("\u00a0+(?=[-\u2010-\u2015])", argument)]
    rest = [word.strip() for word in words if word.strip() not in _LINE_BREAKS]
    if rest and re.fullmatch(r"(.*[/\\])?trtexec(\.exe)?", rest[0]) and not _FLAG.fullmatch(rest[0]):
        rest.pop(0)
    pairs = []
    while rest:
        argument = rest.pop(0)
        match = _FLAG.fullmatch(argument)
        name, value = (_OLDER_NAMES.get(match[1], match[1]), match[2]) if match else (None, None)
        if name is None or (name not in _TAKES_VALUE and name not in _REASONS):
            raise _unknown(argument, name)
        if not value and _TAKES_VALUE.get(name, True) and rest and not _FLAG.fullmatch(rest[0]):
            value = rest.pop(0)
        pairs.append((name, value))
    return pairs


def _unquoted_whole(text: str) -> str:
    """In 'a':'b' the quotes belong to the parts."""
    inside = unquoted(text)
    return text if text[:1] in inside else inside


def _turn_off(flags: Flags, name: str) -> None:
    flags.off.add(name)
    if name in _OPPOSITES:
        flags[_OPPOSITES[name]] = ""
    if name in _ALWAYS_ON:
        flags.notes.append(f"--{name} cannot be turned off: it is always so.")


def parse(arguments: Sequence[str]) -> Flags:
    flags, profile = Flags(), 0
    for name, given in _pairs(arguments):
        value = _unquoted_whole(given or "")
        if name == "useDLACore" and value == "-1":  # That is the GPU.
            continue
        if name in _REASONS and name != "useDLACore" and _TRUTHS.get(value.lower()) is False:
            continue
        if name in _REASONS:
            raise UsageError(f"--{name} is refused: {_REASONS[name]}.")
        if _TAKES_VALUE[name] and not value:
            raise UsageError(f"--{name} needs a value. Write --{name}=VALUE.")
        if name == "plugins" or name in _LIBRARY_FLAGS:  # These may be repeated.
            if value.endswith(".py"):
                flags.plugins.append(value)
            else:
                flags.notes.append(f"--{name}={value} has no effect: {_BUILT_IN}.")
            continue
        if not _TAKES_VALUE[name] and given is not None:
            if (is_on := _TRUTHS.get(value.lower())) is None:
                raise UsageError(f"--{name} is a switch. Give it alone, or as true or false, not as {value!r}.")
            value = ""
            if not is_on:
                _turn_off(flags, name)
                continue
        if name == "layerDeviceTypes" and re.search(r":\s*DLA\s*(,|$)", value, re.IGNORECASE):
            raise UsageError(f"--layerDeviceTypes is refused: {_REASONS['useDLACore']}.")
        if name == "profile":
            profile = Flags(profile=value).count(name, 0, most=1000)
            flags.profiles += [{} for _ in range(profile + 1 - len(flags.profiles))]
            continue
        held = flags.profiles[profile] if name in _PER_PROFILE else flags
        if held.setdefault(name, value) != value:
            raise UsageError(f"--{name} is given twice, as {held[name]!r} and as {value!r}. Give it once.")
        if name in _NOTES:
            flags.notes.append(f"--{name} has no effect: {_NOTES[name]}.")
    if both := sorted(flags.off.intersection(flags)):
        raise UsageError(f"--{both[0]} is given twice, as on and as off. Give it once.")
    return flags


def help_text() -> str:
    lines = ["Usage: tactica exec (--onnx=FILE | --loadEngine=FILE) [OPTIONS]", "", "It takes trtexec's options."]
    for heading, group in HONOURED.items():
        lines += ["", f"=== {heading} Options ===", *(f"  --{flag:<28} {about}" for flag, about in group.items())]
    older = ", ".join(f"--{old} for --{new}" for old, new in _OLDER_NAMES.items() if len(old) > 1)
    lines += ["", f"Older names: {older}"]
    for heading, groups in (("Accepted, with no effect", _WITHOUT_EFFECT), ("Refused", _REFUSED)):
        lines += ["", f"=== {heading} ==="]
        for reason, names in groups.items():
            listed = " ".join(f"--{name.rstrip('=')}" for name in names.split())
            lines += [textwrap.fill(listed, 116, initial_indent="  ", subsequent_indent="  "), f"      {reason}"]
    return "\n".join(lines)
