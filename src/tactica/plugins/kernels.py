"""Compiles the kernels of plugins, and checks their arguments against their parameters."""

from __future__ import annotations

import hashlib
import re
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tactica.backends.cuda import ptxas
from tactica.backends.cuda.backend import CudaBackend
from tactica.backends.cuda.target import Target
from tactica.backends.tactics import NAME, Backend, Compiled, Source
from tactica.errors import PluginError
from tactica.ir import sizes
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor
from tactica.plan.launches import Argument, CudaKernel, Integer, Pointer
from tactica.plan.plan import Tactic

from .launches import Launch

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_HEAD = re.compile(r'(?:extern\s+"C"\s+)?__global__\b([^;{]*?)\b(?!__launch_bounds__)(\w+)\s*\(([^()]*)\)\s*\{')
_QUALIFIERS = {"const", "volatile", "__restrict__", "__restrict", "signed"}
_C_TYPES = {
    "bool": "bool", "char": "int8", "short": "int16", "int": "int32", "long long": "int64",
    "unsigned char": "uint8", "unsigned short": "uint16", "unsigned": "uint32", "unsigned int": "uint32",
    "unsigned long long": "uint64", "size_t": "uint64", "float": "float32", "double": "float64",
}  # fmt: skip
_HELD_AS = {"float16": "uint16", "bfloat16": "uint16", "bool": "uint8"}
_TRITON_TYPES = {"bool": "i1", "bfloat16": "bf16", "float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5"}
_Guarded: TypeAlias = tuple[Argument[Size], Size]
"""An argument, and the condition under which it fits its type."""


class _Built(NamedTuple):
    compiled: Compiled
    name: str = ""
    parameters: int = 0
    """Triton adds pointers to scratch memory after a kernel's own parameters, which this counts too."""


def _scalar(value: Size | float, type_name: str, parameter: str) -> _Guarded:
    if type_name.startswith("float"):
        if not isinstance(value, (int, float)):
            raise ValueError(f"its parameter {parameter!r} is a float, but a dynamic dim needs an integer type")
        bits = int.from_bytes(struct.pack("<d" if type_name == "float64" else "<f", value), "little")
        return Integer(bits), 1
    if isinstance(value, float):
        raise ValueError(f"its parameter {parameter!r} is an integer, but is given {value}")
    width = 1 if type_name == "bool" else int(type_name.rpartition("int")[2])
    if width == 64:
        return Integer(value), 1
    if (fits := sizes.inside(value + (2 ** (width - 1) if type_name[0] == "i" else 0), 2**width)) == 0:
        raise ValueError(f"its parameter {parameter!r} cannot hold {value}")
    return Integer(value), fits


def _c_arguments(declared: Sequence[str], op: Launch, slots: Mapping[Tensor, int]) -> list[_Guarded]:
    if len(declared) != len(op.given):
        raise ValueError(f"it has {len(declared)} parameters, but is given {len(op.given)} arguments")
    found: list[_Guarded] = []
    for parameter, value in zip(declared, op.given, strict=True):
        words = [word for word in re.findall(r"\w+", parameter)[:-1] if word not in _QUALIFIERS]
        type_name, is_pointer = _C_TYPES.get(" ".join(words)), "*" in parameter or "[" in parameter
        if is_pointer != isinstance(value, Tensor):
            raise ValueError(f"its parameter {parameter!r} is given a {'number' if is_pointer else 'tensor'}")
        if isinstance(value, Tensor):
            if type_name not in (None, value.dtype.name, _HELD_AS.get(value.dtype.name)):
                raise ValueError(f"its parameter {parameter!r} is given a tensor of {value.dtype}")
            found.append((Pointer(slots[value]), 1))
        elif type_name is None:
            raise ValueError(f"its parameter {parameter!r} needs one of the types {', '.join(_C_TYPES)}")
        else:
            found.append(_scalar(value, type_name, parameter))
    return found


def _triton_type(value: Tensor | Size | float) -> str:
    if isinstance(value, Tensor):
        name = value.dtype.name
        return "*" + _TRITON_TYPES.get(name, name.replace("float", "fp").replace("uint", "u").replace("int", "i"))
    return "fp32" if isinstance(value, float) else "i32" if sizes.inside(value + 2**31, 2**32) == 1 else "i64"


def _compile_triton(op: Launch, types: Sequence[str], target: Target) -> _Built:
    import triton

    if not isinstance(op.kernel, triton.JITFunction):
        raise ValueError("it must be a plain @triton.jit function, with no autotuner or heuristics around it")
    defaults = {p.name: p.default for p in op.kernel.params if p.is_constexpr and p.has_default}
    constants, names = defaults | op.constants, op.kernel.arg_names
    if unknown := [name for name in constants if name not in names]:
        raise ValueError(f"it has no parameter {unknown[0]!r}")
    passed = [name for name in names if name not in constants]
    if len(passed) != len(types):
        raise ValueError(f"it takes {len(passed)} arguments beside its constants, but is given {len(types)}")
    if op.threads < 32 or op.threads & (op.threads - 1):
        raise ValueError(f"its threads must be a power of two from 32, not {op.threads}")
    typed = dict(zip(passed, types, strict=True))
    aligned = {(names.index(name),): [["tt.divisibility", 16]] for name in passed if typed[name].startswith("*")}
    signature = {name: typed.get(name, "constexpr") for name in names}
    tree = triton.compiler.ASTSource(op.kernel, signature, constants, aligned)
    try:
        kernel, blob = ptxas.compile_triton(tree, target, num_warps=op.threads // 32)
    except Exception as error:
        return _Built(Compiled(error=str(error).strip()))
    facts = kernel.metadata
    if facts.global_scratch_size:
        raise ValueError("it needs global scratch memory, as tensor descriptors do, which plugins do not get")
    parameters = kernel.asm["ptx"].partition(".entry")[2].partition(")")[0].count(".param")
    return _Built(Compiled(blob, shared=facts.shared, threads=32 * facts.num_warps), facts.name, parameters)


class PluginKernels:
    def __init__(self, backend: Backend) -> None:
        assert isinstance(backend, CudaBackend)
        self._backend, self._target = backend, backend.target
        self._compiled: dict[Any, _Built] = {}
        self.blobs: dict[str, bytes] = {}

    def tactic(self, op: Launch, buffers: Sequence[Tensor]) -> Tactic:
        slots = {tensor: at for at, tensor in enumerate(buffers)}
        try:
            (compiled, name, parameters), arguments = (
                self._from_c(op, slots) if isinstance(op.kernel, str) else self._from_triton(op, slots)
            )
            if compiled.error:
                raise ValueError(f"it does not compile for {self._target.name}: {compiled.error}")
            shared = op.shared if compiled.shared is None else compiled.shared
            if shared > self._target.shared_bytes:
                raise ValueError(
                    f"it needs {shared:,} bytes of shared memory, "
                    f"and {self._target.name} has {self._target.shared_bytes:,}"
                )
        except (ValueError, OverflowError) as error:
            raise PluginError(f"the plugin's kernel for node {op.main!r} cannot be used: {error}") from None
        key = hashlib.sha256(compiled.blob).hexdigest()[:24]
        self.blobs[key] = compiled.blob
        passed = (*(argument for argument, _ in arguments), *[Integer(0)] * (parameters - len(arguments)))
        launch = CudaKernel(tuple(op.grid), compiled.threads or op.threads, passed, shared, name=name, code=key)
        return Tactic("plugin", "", (launch,), tuple(fits for _, fits in arguments if fits != 1))

    def _from_c(self, op: Launch, slots: Mapping[Tensor, int]) -> tuple[_Built, list[_Guarded]]:
        text = _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), op.kernel)
        head = _HEAD.search(text)
        if head is None or text.count("__global__") != 1 or op.constants:
            raise ValueError("its source must define exactly one __global__ function, which takes no keywords")
        arguments = _c_arguments([part.strip() for part in head[3].split(",") if part.strip()], op, slots)
        renamed = f'{text[: head.start()]}extern "C" __global__{head[1]}{NAME}({head[3]}) {{{text[head.end() :]}'
        # The namespace lets it use any name that the prelude of every kernel does.
        source = Source("cuda", "plugin", f"namespace plugin {{\n#line 1\n{renamed}\n}}\n")
        if source not in self._compiled:
            (own,) = self._backend.compile([source], lambda: None)
            self._compiled[source] = _Built(own, source.name)
        return self._compiled[source], arguments

    def _from_triton(self, op: Launch, slots: Mapping[Tensor, int]) -> tuple[_Built, list[_Guarded]]:
        types = tuple(map(_triton_type, op.given))
        key = id(op.kernel), types, repr(op.constants), op.threads
        if key not in self._compiled:
            self._compiled[key] = _compile_triton(op, types, self._target)
        arguments: list[_Guarded] = [
            (Pointer(slots[value]), 1)
            if isinstance(value, Tensor)
            else _scalar(value, "float32" if isinstance(value, float) else "int64", "")
            for value in op.given
        ]
        return self._compiled[key], arguments
