"""Builds a session's engine, or takes its plans from a cache, by the hash of the model and the settings."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tactica
from tactica.api import build, options_of
from tactica.engine import Engine, plans_of
from tactica.errors import EngineFileError, log
from tactica.onnx_model.reader import Recipe
from tactica.plugins.usage import used_by
from tactica.runtime import cache, engine_file, targets
from tactica.runtime.discovery import open_device
from tactica.runtime.engine_file import Contents


def _fingerprint(contents: Contents, settings: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(repr((tactica.__version__, settings)).encode())
    for piece in engine_file.pieces(contents):
        digest.update(piece)
    return digest.hexdigest()


def cached_engine(
    recipe: Recipe,
    profiles: Sequence[Mapping[str, Any]],
    usual: Mapping[str, Any],
    options: Mapping[str, Any],
    folder: str | None,
) -> Engine:
    """`usual` has the shapes to tune for. They stay out of the hash, since the engine takes any others too."""
    tuned_for = {name: (None, shape, None) for name, shape in usual.items()}
    filled = [tuned_for | dict(profile) for profile in profiles or [{}]]
    if options["calibration"] or used_by(recipe.model):  # Those may change while the model does not.
        return build(recipe, filled, **options)
    device = open_device(options["device"])
    contents = Contents(recipe.model.SerializeToString(deterministic=True), recipe.weights, {}, sources=recipe.sources)
    path = cache.entry_path("plans", _fingerprint(contents, {**options, "profiles": profiles}), device.description)
    if folder:
        path = Path(os.path.expanduser(folder), "tactica", path.name)
    if found := cache.read_plans(path):
        try:
            planned = targets.find(found.targets, found.blobs, device, len(options_of(found).profiles))
        except (targets.Unusable, EngineFileError) as reason:
            log.debug("The cached plan will not do: %s.", reason)
        else:
            contents.options = found.options
            return Engine(contents, planned, device, None)
    engine, blobs = build(recipe, filled, **options), dict[str, bytes]()
    built = plans_of(engine)
    cache.keep_plans(
        path, Contents(b"", {}, built.contents.options, [targets.encode(built.planned, device, blobs)], blobs)
    )
    return engine
