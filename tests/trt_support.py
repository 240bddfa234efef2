"""Small models, and memory for the addresses that TensorRT's API takes."""

import numpy as np
from support import assert_close, model, noise

import tactica
import tactica.trt as trt
from tactica.trt import _native

RANGE = ((1, 4), (2, 4), (8, 4))


def dense(seed=0, batch="N"):
    return model(
        f"""(float[{batch},4] x) => (float[{batch},3] y) {{
            [product] h = Gemm(x, w, b)
            [squash] y = Tanh(h)
        }}""",
        {"w": noise(4, 3, seed=seed) / 2, "b": noise(3, seed=seed) / 2},
    )


def filled():
    return model(
        """(float[1] x, int64[2] size) => (float[?,?] y) { y = Expand(x, size) }""",
    )


def positions():
    return model("(float[N] x) => (int64[1,?] at, float[N] y) { at = NonZero(x)  y = Neg(x) }")


class Recorder(trt.ILogger):
    def __init__(self):
        trt.ILogger.__init__(self)
        self.lines = []

    def log(self, severity, msg):
        self.lines.append((severity, msg))

    def said(self, text, severity=trt.ILogger.ERROR):
        return any(text in line for level, line in self.lines if level == severity)


class Script:
    """The objects with which every script starts."""

    def __init__(self, made=None, flags=0, **ranges):
        self.log = Recorder()
        self.builder = trt.Builder(self.log)
        self.network = self.builder.create_network(flags)
        self.config = self.builder.create_builder_config()
        self.config.clear_flag(trt.BuilderFlag.TF32)
        self.config.builder_optimization_level = 0
        if ranges:
            self.add_profile(**ranges)
        self.parser = trt.OnnxParser(self.network, self.log)
        if made is not None:
            self.parsed = self.parser.parse(made if isinstance(made, bytes) else made.SerializeToString())

    def add_profile(self, **ranges):
        profile = self.builder.create_optimization_profile()
        for name, (low, best, high) in ranges.items():
            profile.set_shape(name, min=low, opt=best, max=high)
        self.config.add_optimization_profile(profile)
        return profile

    def plan(self):
        return self.builder.build_serialized_network(self.network, self.config)

    def engine(self):
        plan = self.plan()
        assert plan is not None, self.log.lines
        return trt.Runtime(self.log).deserialize_cuda_engine(plan)


class Layers(Script):
    """A network of added layers. Each input keeps the array to run with, and each output the one to expect."""

    def __init__(self, made=None, flags=1, **ranges):
        super().__init__(made, flags, **ranges)
        self.inputs, self.wanted = {}, {}

    def input(self, array, shape=None):
        array, name = np.asarray(array), f"x{len(self.inputs)}"
        self.inputs[name] = array
        return self.network.add_input(name, trt.Weights(array).dtype, array.shape if shape is None else shape)

    def constant(self, value, dtype=None):
        array = np.asarray(value, dtype)
        return self.network.add_constant(array.shape, array).get_output(0)

    def add(self, kind, *arguments, **attributes):
        """The output of a new layer. A keyword such as `input1` sets that input."""
        layer = getattr(self.network, f"add_{kind}")(*arguments)
        for name, value in attributes.items():
            layer.set_input(int(name[5:]), value) if name.startswith("input") else setattr(layer, name, value)
        return layer.get_output(0)

    def expect(self, tensor, array):
        """Also of the shape that can be read before the build."""
        array, shape = np.asarray(array), tensor.shape
        assert not self.log.said(""), self.log.lines
        assert all(read in (-1, real) for read, real in zip(shape, array.shape, strict=True)), (shape, array.shape)
        self.network.mark_output(tensor)
        self.wanted[tensor.name] = array
        return shape

    def check(self, tolerance=1e-4):
        engine = tactica.load(self.engine().serialize(), _native.chosen_device())
        assert_close(engine.run(self.inputs), self.wanted, tolerance)


class Buffer:
    """Like PyCUDA's allocations, it converts to its address."""

    def __init__(self, array):
        self._space, self._like = _native.Space(_native.chosen_device()), np.asarray(array)
        self._memory = self._space.device.allocate(self._like.nbytes)
        self._space.write(int(self), self._like, 0)

    def __int__(self):
        return self._memory.address

    def read(self, shape=None, dtype=None):
        return self._space.read(int(self), self._like.shape if shape is None else shape, dtype or self._like.dtype, 0)


def run(context, **inputs):
    """As scripts for TensorRT 10 do."""
    engine, buffers = context.engine, {name: Buffer(array) for name, array in inputs.items()}
    for name, array in inputs.items():
        assert context.set_input_shape(name, array.shape)
    outputs = [name for name in engine if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT]
    for name in outputs:
        buffers[name] = Buffer(np.zeros(context.get_tensor_shape(name), trt.nptype(engine.get_tensor_dtype(name))))
    for name, buffer in buffers.items():
        assert context.set_tensor_address(name, int(buffer))
    assert context.execute_async_v3(stream_handle=0), engine._logger.lines
    return {name: buffers[name].read() for name in outputs}
