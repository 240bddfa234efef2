"""An engine as a stage of a Ray Data job."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

import tactica
from tactica import ShapeError
from tactica.errors import log
from tactica.ir.interface import check_names

from .batching import holds_rows_like, row_range, rows_of
from .tensors import Tensor, Tensors


class Predictor:
    """For Ray Data's `map_batches`, which makes one in each worker. Each row of a batch is one row of the inputs.

    engine   an engine file's path, its bytes, or the `ray.put` of its bytes
    device   as in `tactica.load`
    columns  the column for each input, where it is not the input's own name
    """

    def __init__(self, engine: Any, device: str = "auto", columns: Mapping[str, str] | None = None) -> None:
        if not isinstance(engine, (str, bytes, os.PathLike)):
            import ray

            if not isinstance(engine, ray.ObjectRef):
                raise tactica.Error(f"`engine` is a path, bytes or their ray.put, not a {type(engine).__name__}.")
            engine = ray.get(engine)
        self._engine = tactica.load(engine, device)
        names = [spec.name for spec in self._engine.inputs]
        check_names(columns or {}, self._engine.inputs, "`columns`")
        if rowless := [spec.name for spec in self._engine.inputs if spec.shape == ()]:
            raise ShapeError(f"input {rowless[0]!r} is a scalar, so it has no axis for rows. Make it a constant.")
        if not names:
            raise ShapeError("the model has no inputs, so there is nothing to give rows to.")
        self._columns = {name: (columns or {}).get(name, name) for name in names}
        self._rows = rows_of(self._engine, names)
        if self._rows.dependence and not any(spec.shape and spec.shape[0] for spec in self._engine.inputs):
            log.warning("Rows run one by one: %s.", self._rows.dependence)

    def __call__(self, batch: Mapping[str, Tensor]) -> Tensors:
        """The outputs, and the columns that are not inputs."""
        if missing := [column for column in self._columns.values() if column not in batch]:
            raise ShapeError(f"there is no column {missing[0]!r}, only {list(batch)}. Map inputs with `columns`.")
        inputs = {name: np.asarray(batch[column]) for name, column in self._columns.items()}
        others = {column: batch[column] for column in batch if column not in self._columns.values()}
        if taken := [spec.name for spec in self._engine.outputs if spec.name in others]:
            raise ShapeError(f"output {taken[0]!r} would replace the column of that name. Rename or drop the column.")
        counts = {name: len(column) for name, column in inputs.items()}
        if len(set(counts.values())) > 1:
            raise ShapeError(f"the inputs differ in their numbers of rows: {counts}.")
        count = max(counts.values())
        if count == 0:
            return {}
        if not any(column.dtype == object and not isinstance(column.flat[0], str) for column in inputs.values()):
            return others | self._run(inputs, count)
        return others | self._run_ragged(inputs, count)

    def _run_ragged(self, inputs: Tensors, count: int) -> Tensors:
        """Ray Data gives rows of unequal shapes as an array of arrays. Those that agree run together."""
        alike: dict[tuple[tuple[int, ...], ...], list[int]] = {}
        for row in range(count):
            alike.setdefault(tuple(np.shape(column[row]) for column in inputs.values()), []).append(row)
        outputs: dict[str, dict[int, Tensor]] = {spec.name: {} for spec in self._engine.outputs}
        for rows in alike.values():
            stacked = {name: np.stack(list(column[rows])) for name, column in inputs.items()}
            for name, output in self._run(stacked, len(rows)).items():
                outputs[name].update(zip(rows, output, strict=True))
        return {name: _column([found[row] for row in range(count)]) for name, found in outputs.items()}

    def _row_range(self, inputs: Tensors, count: int) -> tuple[int, int]:
        engine, shapes = self._engine, {name: column.shape for name, column in inputs.items()}
        if fixed := next((spec.shape[0] for spec in engine.inputs if spec.shape and spec.shape[0]), None):
            return fixed, fixed
        ranges = [row_range(profile, list(shapes)) for profile in engine.profiles if holds_rows_like(profile, shapes)]
        # Where no profile holds them, the engine says why.
        return max(((low, high or count) for low, high in ranges), key=lambda pair: pair[1], default=(1, 1))

    def _run(self, inputs: Tensors, count: int) -> Tensors:
        fewest, most = self._row_range(inputs, count)
        if self._rows.dependence:
            if fewest > 1:
                raise ShapeError(
                    f"the engine runs at least {fewest} rows at once, and {self._rows.dependence}. Build it for a "
                    "batch from 1, or call engine.run in a class of your own."
                )
            most = 1
        pieces: dict[str, list[Tensor]] = {spec.name: [] for spec in self._engine.outputs}
        for start in range(0, count, most):
            rows = min(most, count - start)
            # A piece below the profile's min is filled up with its last row.
            taken = slice(start, start + rows) if rows >= fewest else start + np.minimum(np.arange(fewest), rows - 1)
            for name, output in self._engine.run({name: column[taken] for name, column in inputs.items()}).items():
                if name in self._rows.unbatched_outputs:  # All of it belongs to the one row that ran.
                    output = output[None]
                elif output.shape[:1] != (max(rows, fewest),):
                    raise ShapeError(
                        f"for {max(rows, fewest)} rows, output {name!r} is {list(output.shape)}, so its first axis is "
                        "not the rows. Call engine.run in a class of your own."
                    )
                pieces[name].append(output[:rows])
        return {
            name: np.concatenate(parts)
            if len({part.shape[1:] for part in parts}) == 1
            else _column([row for part in parts for row in part])
            for name, parts in pieces.items()
        }


def _column(rows: list[Tensor]) -> Tensor:
    if len({np.shape(row) for row in rows}) == 1:
        return np.stack(rows)
    return np.fromiter(rows, object, len(rows))
