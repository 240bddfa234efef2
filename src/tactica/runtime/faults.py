"""Turns what kernels report into errors."""

from __future__ import annotations

from typing import Any

import numpy as np

from tactica.errors import ShapeError
from tactica.plan.plan import Plan


class Faults:
    """The one reader of a queue's flag. It holds no device memory, so results may keep it after their context."""

    def __init__(self, flag: np.ndarray[Any, Any], plan: Plan | None = None) -> None:
        self.flag, self.plan = flag.data, plan
        """`plan` is that of the latest run, which gives the flag's numbers their meaning."""

    def check(self) -> None:
        """Raise what the runs that have ended reported, once."""
        if blame := self.flag[0]:
            self.flag[0] = 0
            blamed = self.plan.blamed if self.plan else ()
            node = blamed[blame - 1] if blame <= len(blamed) else "a node"
            raise ShapeError(f"{node} was given an index that is out of range. Check the inputs that it comes from.")
