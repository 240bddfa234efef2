"""How large a request can be and still fit the model, which is checked before anything is decoded."""

from __future__ import annotations

import itertools
import math
import operator
from dataclasses import dataclass

from tactica import Error

from .tensors import Signature

_SPARE_ITEMS = 4096
"""For names, shapes and parameters. A request just past the profile then gets the engine's more exact message."""
_ITEMS_PER_TENSOR = 64
_SPARE_BYTES = 1 << 16
_TEXT_BYTES_PER_ITEM = 96
"""A number with all its digits, on an indented line of its own."""
_BYTES_PER_VALUE, _BYTES_PER_LIST = 32, 128
"""About what Python takes to hold each."""
_BLOCK = 1 << 16


class TooLarge(Error):
    """A request is past a limit."""


@dataclass(frozen=True)
class Budget:
    nbytes: int
    values: int
    lists: int
    """Lists and objects in its JSON."""
    bytes_reason: str
    items_reason: str

    @classmethod
    def of(cls, signature: Signature, most_bytes: int) -> Budget:
        """`most_bytes` is the server's own limit, which is all that bounds an input with no profile."""
        spare = _SPARE_ITEMS + _ITEMS_PER_TENSOR * (len(signature.inputs) + len(signature.outputs))
        option = "serve with a larger --max-request-mib."
        shapes = [slot.largest for slot in signature.inputs if slot.largest is not None]
        if len(shapes) < len(signature.inputs):
            values, lists = spare + most_bytes // _BYTES_PER_VALUE, spare + most_bytes // _BYTES_PER_LIST
            return cls(most_bytes, values, lists, f"Send less at once, or {option}", f"Send it in binary, or {option}")
        values = spare + sum(map(math.prod, shapes))
        lists = spare + sum(sum(itertools.accumulate(shape[:-1], operator.mul)) for shape in shapes)
        listed = ", ".join(f"{slot.name!r} {list(slot.largest or ())}" for slot in signature.inputs)
        fit = f"The model takes at most {listed or 'no inputs'}."
        needed = _SPARE_BYTES + _TEXT_BYTES_PER_ITEM * (values + 2 * lists - 3 * _SPARE_ITEMS)
        if needed < most_bytes and all(slot.datatype != "BYTES" for slot in signature.inputs):
            return cls(needed, values, lists, fit, fit)
        return cls(most_bytes, values, lists, f"Send less at once, or {option}", fit)

    def check_bytes(self, count: int) -> None:
        if count > self.nbytes:
            raise TooLarge(f"the request is over the limit of {self.nbytes} bytes. {self.bytes_reason}")

    def check_json(self, text: bytes) -> None:
        """Counts by punctuation, since parsing takes up to 30 times the memory of the text."""
        plain, values, lists, in_string = text.replace(b"\\\\", b"").replace(b'\\"', b""), 0, 0, 0
        for start in range(0, len(plain), _BLOCK):
            parts = plain[start : start + _BLOCK].split(b'"')
            outside, in_string = b"".join(parts[in_string::2]), (in_string + len(parts) - 1) % 2
            values, lists = values + outside.count(b","), lists + outside.count(b"[") + outside.count(b"{")
            if values > self.values or lists > self.lists:
                raise TooLarge(
                    f"the request's JSON has more than {self.values} values or {self.lists} lists. {self.items_reason}"
                )

    def check_strings(self, count: int) -> None:
        """For strings in binary, which take far more memory than their bytes if they are short."""
        if count > self.values:
            raise TooLarge(f"the request has more than {self.values} strings. {self.bytes_reason}")
