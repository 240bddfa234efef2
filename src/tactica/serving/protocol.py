"""Inference requests and responses of the Open Inference Protocol, with its binary tensor extension."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tactica import ShapeError

from . import tensors
from .budget import Budget
from .tensors import Signature, Slot, Tensors

JSON_LENGTH = "Inference-Header-Content-Length"
VERSION = "1"
_MAX_RANK = 32
_UNSUPPORTED = {"shared_memory_region": "shared memory", "classification": "classification"}
_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", bool: "true or false", int: "an integer"}


@dataclass(frozen=True)
class Request:
    inputs: Tensors
    outputs: dict[str, bool]
    """The outputs that it wants, and for each whether in binary."""
    id: str | None


def _field(holder: dict[str, Any], key: str, kind: type, where: str, default: Any = None) -> Any:
    value = holder.get(key)
    if value is None:
        return default
    if type(value) is not kind:
        raise ShapeError(f'"{key}" in {where} must be {_JSON_NAMES[kind]}, not {value!r:.60}.')
    return value


def _named(header: dict[str, Any], role: str, slots: Sequence[Slot]) -> list[tuple[Slot, dict[str, Any], Any]]:
    """Each entry of "inputs" or "outputs", between its slot and its parameters."""
    known, found = {slot.name: slot for slot in slots}, {}
    for entry in _field(header, f"{role}s", list, "the request", []):
        if type(entry) is not dict or type(name := entry.get("name")) is not str:
            raise ShapeError(f'each of "{role}s" must be an object with a "name", not {entry!r:.60}.')
        if name not in known:
            raise ShapeError(f"{name!r:.200} is not an {role} of the model. Its {role}s are {list(known)}.")
        if name in found:
            raise ShapeError(f"{role} {name!r} is listed twice.")
        parameters = _field(entry, "parameters", dict, f"{role} {name!r}", {})
        for key, extension in _UNSUPPORTED.items():
            if parameters.get(key):
                raise ShapeError(f'{role} {name!r} uses the {extension} extension, which this server lacks: "{key}".')
        found[name] = known[name], entry, parameters
    return list(found.values())


def _shape(slot: Slot, entry: dict[str, Any]) -> list[int]:
    if entry.get("datatype") != slot.datatype:
        raise ShapeError(
            f'input {slot.name!r} must have "datatype" {slot.datatype}, not {entry.get("datatype")!r:.60}.'
        )
    shape = entry.get("shape")
    if type(shape) is not list or len(shape) > _MAX_RANK or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
        raise ShapeError(f'input {slot.name!r} needs "shape" with a list of its sizes, not {shape!r:.60}.')
    return shape


def _split(body: bytes, json_length: str | None, budget: Budget) -> tuple[dict[str, Any], memoryview]:
    length = len(body)
    if json_length is not None:
        if not json_length.isdecimal() or len(json_length) > 20 or int(json_length) > len(body):
            raise ShapeError(f"{JSON_LENGTH} is {json_length!r:.60}, but the body has {len(body)} bytes.")
        length = int(json_length)
    budget.check_json(text := body[:length])
    try:
        header = json.loads(text)
    except (ValueError, RecursionError) as error:
        hint = "" if json_length else f" If binary data follows the JSON, set the header {JSON_LENGTH}."
        raise ShapeError(f"the request is not JSON: {error}.{hint}") from None
    if type(header) is not dict:
        raise ShapeError('the request must be a JSON object with "inputs".')
    return header, memoryview(body)[length:]


def _read_raw(body: bytes, signature: Signature) -> Request:
    """Triton's raw binary request: the body is the only input's data, and every output goes back in binary."""
    if len(signature.inputs) != 1:
        raise ShapeError(
            f"{JSON_LENGTH} is 0, which makes the body one input's data, but the model has {len(signature.inputs)}."
        )
    (slot,) = signature.inputs
    return Request({slot.name: tensors.from_raw(body, slot)}, {output.name: True for output in signature.outputs}, None)


def read_request(body: bytes, json_length: str | None, signature: Signature, budget: Budget) -> Request:
    """Raises ShapeError for whatever is wrong with it, short of its shapes, which the engine judges."""
    if json_length == "0":
        return _read_raw(body, signature)
    header, binary = _split(body, json_length, budget)
    inputs = {}
    for slot, entry, parameters in _named(header, "input", signature.inputs):
        shape, size = _shape(slot, entry), _field(parameters, "binary_data_size", int, f"input {slot.name!r}")
        if size is None:
            inputs[slot.name] = tensors.from_json(entry.get("data"), slot, shape)
            continue
        if entry.get("data") is not None:
            raise ShapeError(f'input {slot.name!r} has both "data" and a binary_data_size. Send one of them.')
        if not 0 <= size <= len(binary):
            raise ShapeError(f"input {slot.name!r} has a binary_data_size of {size}, but {len(binary)} bytes are left.")
        if slot.datatype == "BYTES":
            budget.check_strings(math.prod(shape))
        inputs[slot.name], binary = tensors.from_binary(binary[:size], slot, shape), binary[size:]
    if missing := [slot.name for slot in signature.inputs if slot.name not in inputs]:
        raise ShapeError(
            f"input {missing[0]!r} is missing. The model's inputs are {[s.name for s in signature.inputs]}."
        )
    if len(binary):
        raise ShapeError(f"the body has {len(binary)} bytes more than the inputs' binary_data_size add up to.")
    options = _field(header, "parameters", dict, "the request", {})
    in_binary = _field(options, "binary_data_output", bool, "the request", False)
    outputs = {
        slot.name: _field(parameters, "binary_data", bool, f"output {slot.name!r}", in_binary)
        for slot, _, parameters in _named(header, "output", signature.outputs)
    }
    everything = {slot.name: in_binary for slot in signature.outputs}
    return Request(inputs, outputs or everything, _field(header, "id", str, "the request"))


def write_response(model: str, request: Request, outputs: Tensors) -> tuple[bytes, dict[str, str]]:
    """The body and its HTTP headers."""
    entries, binary = [], []
    for name, in_binary in request.outputs.items():
        tensor = outputs[name]
        entry: dict[str, Any] = {"name": name, "datatype": tensors.datatype_of(tensor), "shape": tensor.shape}
        if in_binary:
            binary.append(tensors.to_binary(tensor))
            entry["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            entry["data"] = tensors.to_json(tensor)
        entries.append(entry)
    echo = {} if request.id is None else {"id": request.id}
    header = json.dumps({"model_name": model, "model_version": VERSION, **echo, "outputs": entries}).encode()
    if not binary:
        return header, {"Content-Type": "application/json"}
    return b"".join([header, *binary]), {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(header))}


def metadata(model: str, signature: Signature) -> dict[str, Any]:
    def described(slots: Sequence[Slot]) -> list[dict[str, Any]]:
        return [{"name": s.name, "datatype": s.datatype, "shape": [-1] if s.shape is None else s.shape} for s in slots]

    inputs, outputs = described(signature.inputs), described(signature.outputs)
    return {"name": model, "versions": [VERSION], "platform": "tactica", "inputs": inputs, "outputs": outputs}
