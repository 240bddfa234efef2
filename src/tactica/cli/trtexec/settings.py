"""A command line's values, checked before any work starts, and echoed as trtexec does."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from typing import Any

from tactica import trt
from tactica.cli.results import check_target
from tactica.cli.shapes import cuts
from tactica.compiler.options import MAX_EFFORT
from tactica.errors import UsageError
from tactica.text import format_dims
from tactica.tools.timing import Schedule

from . import specs
from .flags import Flags

_MAX_STREAMS = 256
_VERBOSITIES = {name.lower(): level for name, level in trt.ProfilingVerbosity.__members__.items()}
_READ = ("onnx", "loadEngine", "refitFromOnnx", "calib")
_WRITTEN = ("saveEngine", "timingCacheFile", "exportTimes", "exportOutput", "exportProfile", "exportLayerInfo")
_FOR_BUILDS = """fp16 bf16 int8 fp8 best noTF32 stronglyTyped calib precisionConstraints layerPrecisions
    layerOutputTypes inputIOFormats outputIOFormats workspace memPoolSize builderOptimizationLevel timingCacheFile
    noBuilderCache errorOnTimingCacheMiss"""
_FOR_RUNS = "loadInputs dumpOutput dumpProfile dumpRawBindingsToFile exportTimes exportOutput exportProfile"


class Settings:
    def __init__(self, flags: Flags) -> None:
        self.flags, self.notes = flags, list(flags.notes)
        self.paths = {name: os.path.expanduser(flags[name]) for name in (*_READ, *_WRITTEN) if name in flags}
        self.builds = "loadEngine" not in flags
        self.runs = not any(name in flags for name in ("skipInference", "timeDeserialize", "timeRefit"))
        self.device = flags.count("device", 0, most=9999)

        self.shapes = specs.shapes(flags.get("shapes"), "shapes")
        self.profiles = [{name: specs.shapes(spec, name) for name, spec in one.items()} for one in flags.profiles]
        self.precisions = [name for name in ("fp16", "bf16", "int8", "fp8") if name in flags]
        if "best" in flags:
            self.precisions = [
                name for name in dict.fromkeys(["fp16", "int8", *self.precisions]) if name not in flags.off
            ]
        self.workspace, other_pools = specs.workspace(flags.get("workspace"), flags.get("memPoolSize"))
        self.notes += [f"The pool {pool} has no effect: it only tunes TensorRT." for pool in other_pools]
        if "workspace" in flags and "workspace" in (flags.get("memPoolSize") or "").lower():
            self.notes.append("--workspace has no effect: --memPoolSize gives the workspace.")
        self.level = flags.count("builderOptimizationLevel", -1, -1, MAX_EFFORT)
        self.verbosity = _VERBOSITIES[flags.choice("profilingVerbosity", _VERBOSITIES, "layer_names_only")]
        self.constraints = flags.choice("precisionConstraints", ("none", "prefer", "obey"), "none")
        self.layer_precisions = specs.layer_types(flags.get("layerPrecisions"), "layerPrecisions")
        self.layer_output_types = specs.layer_types(flags.get("layerOutputTypes"), "layerOutputTypes")
        self.input_types = specs.io_types(flags.get("inputIOFormats"), "inputIOFormats")
        self.output_types = specs.io_types(flags.get("outputIOFormats"), "outputIOFormats")

        self.profile = flags.count("useProfile", 0)
        seconds = flags.number("duration", 3, -1)
        self.schedule = Schedule(
            warmup=flags.number("warmUp", 200) / 1e3,
            seconds=math.inf if seconds < 0 else seconds,
            least=flags.count("iterations", 10),
            delay=flags.number("sleepTime", 0) / 1e3,
            idle=flags.number("idleTime", 0) / 1e3,
        )
        self.streams = flags.count("infStreams", 1, 1, _MAX_STREAMS)
        self.transfers = "noDataTransfers" not in flags
        self.averaged = flags.count("avgRuns", 10, 1)
        listed = (flags.get("percentile") or "90,95,99").split(",")
        self.percentiles = [Flags(percentile=text).number("percentile", 0, 0, 100) for text in listed]
        self._check()

    def _check(self) -> None:
        flags = self.flags
        if self.builds and "onnx" not in flags:
            raise UsageError("Model missing or format not recognized. Give --onnx=FILE or --loadEngine=FILE.")
        for one, other in (("stronglyTyped", "best"), ("noDataTransfers", "includeDataTransfers")):
            if one in flags and other in flags:
                raise UsageError(f"--{one} and --{other} contradict each other. Give one of them.")
        if not self.builds:
            idle = [name for name in ("onnx", *_FOR_BUILDS.split()) if name in flags] + list(flags.profiles[0])
            self.notes += [f"--{name} has no effect: it is for building, and the engine is loaded." for name in idle]
        elif "calib" in flags and not {"int8", "fp8"} & set(self.precisions):
            self.notes.append("--calib has no effect without --int8, --fp8 or --best.")
        if not self.runs:
            self.notes += [f"--{name} has no effect: nothing is run." for name in _FOR_RUNS.split() if name in flags]
        inputs = [path for item in (flags.get("loadInputs") or "").split(",") for _, path in cuts(item, ":")]
        for name in _WRITTEN:
            if name in flags:
                # A loaded engine may be saved in place, since the old file stays until the new one is whole.
                spared = (name, "loadEngine" if name == "saveEngine" else "")
                others = [path for other, path in self.paths.items() if other not in spared]
                check_target(self.paths[name], [*inputs, *others], like_trtexec=True)

    def echo(self) -> Iterator[str]:
        for heading, rows in self._rows().items():
            yield f"=== {heading} Options ==="
            for label, value in rows.items():
                shown = ("Enabled" if value else "Disabled") if isinstance(value, bool) else value
                yield f"{label}: {'' if shown is None else shown}".rstrip()

    def _rows(self) -> dict[str, dict[str, Any]]:
        flags = self.flags
        workspace = "default" if self.workspace is None else f"{self.workspace / specs.MIB:g} MiB"
        built = "; ".join(f"{name}={spec}" for profile in flags.profiles for name, spec in profile.items())
        shapes = ",".join(f"{name}:{format_dims(dims)}" for name, dims in self.shapes.items())
        cache = "disable" if "noBuilderCache" in flags else "global" if "timingCacheFile" in flags else "local"
        return {
            "Model": {"Format": "ONNX" if self.builds else "*", "Model": flags.get("onnx")},
            "Build": {
                "Max batch": "explicit batch",
                "Memory Pools": f"workspace: {workspace}",
                "Precision": "+".join(["FP32", *map(str.upper, self.precisions)]),
                "LayerPrecisions": flags.get("layerPrecisions"),
                "Calibration": flags.get("calib"),
                "Skip inference": "skipInference" in flags,
                "Save engine": flags.get("saveEngine"),
                "Load engine": flags.get("loadEngine"),
                "Profiling verbosity": int(self.verbosity),
                "timingCacheMode": cache,
                "timingCacheFile": flags.get("timingCacheFile"),
                "BuilderOptimizationLevel": self.level,
                "Input(s)s format": flags.get("inputIOFormats") or "model",
                "Output(s)s format": flags.get("outputIOFormats") or "model",
                "Input build shapes": built or "model",
            },
            "System": {"Device": self.device},
            "Inference": {
                "Batch": "Explicit",
                "Input inference shapes": shapes or "model",
                "Iterations": self.schedule.least,
                "Duration": f"{flags.number('duration', 3, -1):g}s (+ {self.schedule.warmup * 1e3:g}ms warm up)",
                "Sleep time": f"{self.schedule.delay * 1e3:g}ms",
                "Idle time": f"{self.schedule.idle * 1e3:g}ms",
                "Inference Streams": self.streams,
                "ExposeDMA": "exposeDMA" in flags,
                "Data transfers": self.transfers,
                "Multithreading": "threads" in flags,
                "CUDA Graph": True,
                "Separate profiling": True,
                "Time Deserialize": "timeDeserialize" in flags,
                "Time Refit": "timeRefit" in flags,
                "Inputs": flags.get("loadInputs"),
            },
            "Reporting": {
                "Verbose": "verbose" in flags,
                "Averages": f"{self.averaged} inferences",
                "Percentiles": ",".join(f"{share:g}" for share in self.percentiles),
                "Dump refittable layers": "dumpRefit" in flags,
                "Dump output": "dumpOutput" in flags,
                "Profile": "dumpProfile" in flags,
                "Export timing to JSON file": flags.get("exportTimes"),
                "Export output to JSON file": flags.get("exportOutput"),
                "Export profile to JSON file": flags.get("exportProfile"),
            },
        }
