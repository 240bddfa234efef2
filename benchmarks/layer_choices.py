"""Carries what int8 calibration chose for a trained model over to a seeded one, so that the same kernels are timed.

Choices are a letter for each quantizable activation, in the model's order: "8" for one range, "s" for smoothed, and "h"
for layers kept in 16 bits.
"""


def _lines(cache: bytes) -> dict[str, str]:
    return {name: digits for name, _, digits in (line.rpartition(": ") for line in cache.decode().splitlines()[1:])}


def choices_of(activations: list[str], cache: bytes) -> str:
    lines = _lines(cache)
    return "".join(
        "h" if f"{x} [not int8]" in lines else "s" if f"{x} [channel *]" in lines else "8" for x in activations
    )


def with_choices(activations: list[str], cache: bytes, choices: str) -> bytes:
    """Seeded weights have no outliers, so smoothing gives each channel the tensor's own range."""
    lines, added = _lines(cache), []
    for name, choice in zip(activations, choices, strict=True):
        if choice != "8":
            added.append(f"{name} [{'not int8' if choice == 'h' else 'channel *'}]: {lines[name]}\n")
    return cache + "".join(added).encode()
