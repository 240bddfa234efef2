"""The top classes of a classifier's outputs, and the files that name them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tactica
from tactica.errors import os_errors
from tactica.text import decode_text, format_dims


def read_labels(path: str) -> list[str]:
    """One on each line, or all on one with semicolons as in DeepStream, or JSON: a list, or a table by number."""
    with os_errors(f"cannot read the labels {path!r}"):
        text = decode_text(Path(os.path.expanduser(path)).read_bytes()).strip()
    if not path.lower().endswith(".json"):
        lines = text.splitlines()
        return [label.strip() for label in (text.rstrip(";").split(";") if len(lines) == 1 else lines)]
    try:
        table = json.loads(text)
        table = table.get("id2label", table) if isinstance(table, dict) else dict(enumerate(table))
        by_number = {int(number): label for number, label in table.items()}
        labels = (by_number[number] for number in range(len(by_number)))
        return [" ".join(label) if isinstance(label, list) else str(label) for label in labels]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise tactica.Error(f"{path!r} is neither a JSON list of labels nor a table of them by number.") from None


def _holds_scores(array: np.ndarray[Any, Any]) -> bool:
    """[classes] or [rows, classes], where a convolution may leave dims of 1 at the end."""
    count = array.shape[min(1, array.ndim - 1)] if array.ndim else 0
    return "float" in array.dtype.name and count > 1 and set(array.shape[2:]) <= {1}


def top_classes(
    outputs: Iterable[tuple[str, np.ndarray[Any, Any]]], count: int, labels: Sequence[str] | None
) -> Iterator[dict[str, Any]]:
    """The best of each row of each output that holds scores. Labels go to the outputs that have as many classes."""
    arrays = dict(outputs)
    scored = {n: np.atleast_2d(a.astype(np.float64)) for n, a in arrays.items() if _holds_scores(a)}
    if not scored:
        listed = ", ".join(f"{name!r} is {array.dtype} {format_dims(array.shape)}" for name, array in arrays.items())
        raise tactica.Error(f"no output holds class scores, as floats of ROWSxCLASSES: {listed}. Leave out --top.")
    if labels is not None and len(labels) not in (counts := [array.shape[1] for array in scored.values()]):
        raise tactica.Error(
            f"there are {len(labels)} labels, but {' or '.join(map(str, counts))} classes. Give one label for each, "
            "with no title above them, and with the background if the model has that class."
        )
    for name, array in scored.items():
        for row, scores in enumerate(array.reshape(array.shape[:2])):
            with np.errstate(all="ignore"):
                are_shares = scores.min() >= 0 and scores.max() <= 1
                shares = scores if are_shares else np.exp(scores - scores.max()) / np.exp(scores - scores.max()).sum()
            for number in np.argsort(-scores, kind="stable")[:count].tolist():
                score, share = (float(x[number]) if np.isfinite(x[number]) else None for x in (scores, shares))
                label = labels[number] if labels and len(labels) == len(scores) else None
                yield {
                    "output": name,
                    "row": row,
                    "class": number,
                    "label": label,
                    "score": score,
                    "probability": share,
                }
