"""Turns what kernels report into errors."""

from __future__ import annotations

import numpy as np

from tactica.errors import Error, ShapeError
from tactica.ir import constraints
from tactica.ir.primitives import FaintCheck
from tactica.ir.values import Values
from tactica.plan.plan import Plan


class Overflowed(Exception):
    """Float16 overflowed or underflowed in the present call, which can still be repeated."""


def is_faint(values: np.ndarray) -> bool:
    """What a `FaintCheck` finds, for an array on the host."""
    if values.size < FaintCheck.LEAST_SIGNAL or not abs(values.item(values.size // 2)) < FaintCheck.FAINT:
        return False
    return bool(0 < max(values.max(), -values.min()) < FaintCheck.FAINT)


class Faults:
    """The one reader of a queue's flag. It holds no device memory, so results may keep it after their context."""

    def __init__(self, flag: np.ndarray, plan: Plan | None = None) -> None:
        self._words, self.flag = flag, flag.view(np.int64).data
        """`flag[0]` is the first two words in one, for a quick look. A broken constraint's subjects follow it."""
        self.overflows, self.was_late = 0, False
        """How many there have been, and whether one was found only after its call had returned."""
        self.has_spoiled_state = False
        """Whether a run that failed has left its mark on the session's state."""
        self.plan = plan
        """The plan of the latest run, which gives the flag's numbers their meaning."""

    def check(self, repeatable: bool = False) -> None:
        """Raise what the runs that have ended reported, once. With `repeatable`, that is the present call alone."""
        if not self.flag[0]:
            return
        (blame, overflowed), self.flag[0] = self._words[:2].tolist(), 0
        kept = self.plan.state if self.plan else ()
        self.has_spoiled_state |= not repeatable or any(one.is_overwritten for one in kept)
        if overflowed:  # It comes first, since it may have made the bad index.
            self.overflows += 1
            if repeatable:
                raise Overflowed
            self.was_late = True
            raise Error(
                "float16 overflowed in a run that was not waited for, or an input was too faint for it, or a kernel "
                "met NaN or an infinity that it cannot carry, so the results since the last wait may be wrong. Run "
                "those inputs again: this context now waits for each call, until the engine has been rebuilt for them. "
                "Then capture any CUDA graph again. To avoid this, build with such inputs as `sample_inputs`, or in "
                "bf16."
            )
        if self.plan and 0 < -blame <= len(self.plan.reported):
            need = self.plan.reported[-blame - 1]
            values = Values.of(dict(zip(need.subjects, self.flag[1:].tolist(), strict=False)))
            raise ShapeError(constraints.explain(need, values, self.plan.origins, {}))
        blamed = self.plan.blamed if self.plan else ()
        node = blamed[blame - 1] if 0 < blame <= len(blamed) else "a node"
        raise ShapeError(f"{node} was given an index that is out of range. Check the inputs that it comes from.")
