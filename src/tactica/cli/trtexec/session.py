"""One call of `tactica exec`, from its arguments to its verdict."""

from __future__ import annotations

import functools
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tactica
from tactica import trt
from tactica.cli.output import printable
from tactica.errors import UsageError, os_errors
from tactica.inputs.arrays import Arrays, read_arrays
from tactica.ir.interface import TensorSpec
from tactica.runtime.discovery import open_device
from tactica.runtime.files import write_file
from tactica.text import format_dims
from tactica.tools import timing
from tactica.tools.samples import complete_inputs
from tactica.trt import _native

from . import flags, reports, specs
from .building import build
from .log import Log
from .settings import Settings

_UNFIT_KINDS = ("object", "complex")
_BUILD_FAILED = (
    "Engine could not be created from network",
    "Building engine failed",
    "Failed to create engine from model or file.",
    "Engine set up failed",
)


def _read_raw(path: str, tensor_spec: TensorSpec, shape: tuple[int, ...]) -> np.ndarray[Any, Any]:
    path, dtype = os.path.expanduser(path), tensor_spec.dtype.numpy
    wanted = f"input {tensor_spec.name!r} is {tensor_spec.dtype} {format_dims(shape)}"
    with os_errors(f"cannot read {path!r}"):
        content = np.fromfile(path, np.uint8)
    if content[:6].tobytes() == b"\x93NUMPY":
        array: Any = read_arrays(path)
        if (array.dtype, array.shape) != (dtype, shape):
            raise tactica.ShapeError(f"{path!r} holds {array.dtype} {format_dims(array.shape)}, but {wanted}.")
        return array
    if content.size != (nbytes := math.prod(shape) * dtype.itemsize):
        raise tactica.ShapeError(
            f"{path!r} has {content.size:,} bytes, but {wanted}, which is {nbytes:,}. "
            "Write it with array.astype(TYPE).tofile(FILE), or give its shape with --shapes."
        )
    return content.view(dtype).reshape(shape)


def _lane(engine: tactica.Engine, inputs: Arrays, outputs: Arrays, settings: Settings) -> timing.Lane:
    if engine.device == "cpu":
        return timing.BlockingLane(functools.partial(engine.context().run, inputs))
    from .gpu_lane import GpuLane

    return GpuLane(engine, inputs, outputs, settings)


class _Session:
    def __init__(self, settings: Settings, log: Log) -> None:
        self._settings, self._flags, self._paths, self._log = settings, settings.flags, settings.paths, log

    def run(self) -> None:
        self._log.info(*self._settings.echo())
        for note in self._settings.notes:
            self._log.warn(note)
        tactica.load_plugins(*self._flags.plugins)
        engine = self._engine(self._device())
        if "refitFromOnnx" in self._flags:
            self._timed("Engine refitted", lambda: engine.refit(self._paths["refitFromOnnx"]))
        if "saveEngine" in self._flags:
            engine.save(self._paths["saveEngine"])
        if "timeDeserialize" in self._flags:
            content = engine.to_bytes()
            self._timed("Engine deserialized", lambda: tactica.load(content, engine.device))
        refittable = {name: array for name, array in engine.weights.items() if name not in engine.frozen_weights}
        if "timeRefit" in self._flags:
            self._timed("Engine refitted", lambda: engine.refit(refittable))
        if "dumpRefit" in self._flags:
            self._log.info("=== Refittable weights ===", *refittable)
        self._describe(engine)
        if self._settings.runs:
            self._benchmark(engine)
        elif "skipInference" in self._flags:
            self._log.info("Skipped inference phase since --skipInference is added.")

    def _device(self) -> str:
        name = _native.chosen_device(self._settings.device if "device" in self._flags else None)
        self._log.info("=== Device Information ===", f"Selected Device: {open_device(name).description}")
        self._log.info(f"Architecture: {open_device(name).architecture}", f"tactica version: {tactica.__version__}")
        return name

    def _timed(self, done: str, work: Callable[[], Any]) -> Any:
        began = time.perf_counter()
        result = work()
        self._log.info(f"{done} in {reports.number(time.perf_counter() - began)} sec.")
        return result

    def _engine(self, device: str) -> tactica.Engine:
        builds = self._settings.builds
        try:
            if builds:
                engine = self._timed("Engine built", lambda: build(self._settings, device, self._log))
            else:
                engine = self._timed("Engine loaded", lambda: tactica.load(self._paths["loadEngine"], device))
        except tactica.Error as error:
            raise tactica.Error("\n".join([str(error), *_BUILD_FAILED[0 if builds else 2 :]])) from None
        size = len(engine.to_bytes()) if builds else os.path.getsize(self._paths["loadEngine"])
        self._log.info(f"{'Created' if builds else 'Loaded'} engine with size: {reports.number(size / specs.MIB)} MiB")
        return engine

    def _describe(self, engine: tactica.Engine) -> None:
        if "dumpOptimizationProfile" in self._flags:
            for at, profile in enumerate(engine.profiles):
                for name, three in (profile.shapes | profile.values).items():
                    low, best, high = map(format_dims, three)
                    self._log.info(f"Model input {name} (profile {at}): min={low}, opt={best}, max={high}")
        if "dumpLayerInfo" in self._flags or "exportLayerInfo" in self._flags:
            tell = trt.ICudaEngine(engine, self._log).create_engine_inspector().get_engine_information
            if "dumpLayerInfo" in self._flags:
                self._log.info("Layer Information:", tell(trt.LayerInformationFormat.ONELINE))
            if "exportLayerInfo" in self._flags:
                write_file(self._paths["exportLayerInfo"], tell(trt.LayerInformationFormat.JSON).encode())

    def _inputs(self, engine: tactica.Engine) -> Arrays:
        tensor_specs, chosen = {tensor_spec.name: tensor_spec for tensor_spec in engine.inputs}, self._settings.profile
        if chosen >= len(engine.profiles):
            raise UsageError(f"--useProfile is {chosen}, but the engine has {len(engine.profiles)}, numbered from 0.")
        if unfit := [spec.name for spec in (*engine.inputs, *engine.outputs) if spec.dtype.kind in _UNFIT_KINDS]:
            raise tactica.Error(f"{unfit[0]!r} is not a tensor of real numbers. Time this engine with `tactica bench`.")
        shapes = specs.matched(self._settings.shapes, tensor_specs, "shapes", "input tensor")
        given: Arrays = {}
        for name in _native.shape_tensors(engine):
            own = _native.value_range(engine, name, chosen)
            if (values := shapes.pop(name, own[1] if own else None)) is not None:
                given[name] = np.array(values, tensor_specs[name].dtype.numpy)
                if tensor_specs[name].shape == () and len(values) == 1:
                    given[name] = given[name].reshape(())
        if negative := [name for name, shape in shapes.items() if min(shape, default=0) < 0]:
            raise UsageError(f"--shapes gives input {negative[0]!r} a negative size. Give the real size.")
        inputs = complete_inputs(engine.inputs, engine.profiles[chosen : chosen + 1], shapes, given)
        files = specs.files(self._flags.get("loadInputs"), tensor_specs)
        for name, tensor_spec in tensor_specs.items():
            if name in files:
                inputs[name] = _read_raw(files[name], tensor_spec, inputs[name].shape)
            source = f"values loaded from {files[name]}" if name in files else "given values" if name in given else ""
            self._log.info(f"Using {source or 'random values'} for input {name}")
            self._log.info(f"Input binding for {name} with dimensions {format_dims(inputs[name].shape)} is created.")
        return inputs

    def _benchmark(self, engine: tactica.Engine) -> None:
        flags, paths = self._flags, self._paths
        inputs = self._inputs(engine)
        outputs = engine.run(inputs)
        for name, array in outputs.items():
            self._log.info(f"Output binding for {name} with dimensions {format_dims(array.shape)} is created.")
        self._log.info("Starting inference")
        lanes = [_lane(engine, inputs, outputs, self._settings) for _ in range(self._settings.streams)]
        queries, warmed = timing.trace(lanes, self._settings.schedule, "threads" in flags)
        if not queries:
            raise tactica.Error("it was stopped before a query had been timed.")
        self._log.info(*reports.summary(queries, warmed, self._settings))
        if "exportTimes" in flags:
            reports.write_json(paths["exportTimes"], list(map(reports.times_row, queries)))
        if "dumpOutput" in flags:
            self._log.info(*reports.output_lines(outputs))
        if "exportOutput" in flags:
            reports.write_json(paths["exportOutput"], reports.output_rows(outputs))
        if "dumpRawBindingsToFile" in flags:
            written = (*reports.write_raw(inputs, "input"), *reports.write_raw(outputs, "output"))
            self._log.info(*(f"Wrote {path}" for path in written))
        if "dumpProfile" in flags or "exportProfile" in flags:
            rows = reports.profile_rows(engine, inputs)
            if "dumpProfile" in flags:
                self._log.info(*reports.profile_lines(rows))
            if "exportProfile" in flags:
                reports.write_json(paths["exportProfile"], rows)


def main(arguments: Sequence[str]) -> int:
    """The exit status, which is 1 for every failure."""
    if not arguments or "--help" in arguments or "-h" in arguments:
        print(flags.help_text())
        return 0 if arguments else 1
    call = printable(" ".join(["tactica exec", *arguments]), lines=False)
    banner = f"tactica.exec [tactica v{tactica.__version__}] # {call}"
    print(f"&&&& RUNNING {banner}", flush=True)
    log, passed = Log(), False
    try:
        settings = Settings(flags.parse(arguments))
        log.verbose = "verbose" in settings.flags
        with log.taking_over():
            _Session(settings, log).run()
        passed = True
    except tactica.Error as error:
        log.error(str(error))
    except MemoryError:
        log.error("the host is out of memory. Use smaller inputs, or free some.")
    finally:
        print(f"&&&& {'PASSED' if passed else 'FAILED'} {banner}", flush=True)
    return 0 if passed else 1
