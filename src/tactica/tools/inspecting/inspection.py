"""`inspect`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tactica
from tactica.engine import Engine
from tactica.onnx_model import graphs, model_files
from tactica.runtime.engine_file import MAGIC, is_meant_as_engine
from tactica.runtime.files import sources_of, write_file

from . import engines, models, pages
from .engines import EngineView
from .models import ModelView


def inspect(
    source: graphs.Source | Engine,
    html: str | os.PathLike[str] | None = None,
    *,
    measure: bool | None = None,
    inputs: Mapping[str, Any] | None = None,
    device: str = "auto",
) -> ModelView | EngineView:
    """Describe a model or an engine: a path, its bytes, an onnx.ModelProto or a tactica.Engine.

    html     also write a page that draws it, and needs no network
    measure  run an engine, if it has a plan for this machine, to time its steps. That runs its native code, so by
             default it is done only if `inputs` are given, or the source is an Engine, whose code is loaded already.
    inputs   arrays to run it on, by name. The others are random.
    """
    tactica.load_plugins()
    measure = bool(inputs) or isinstance(source, Engine) if measure is None else measure
    content = source.to_bytes() if isinstance(source, Engine) else source
    path = Path(content) if isinstance(content, (str, os.PathLike)) else None
    found: ModelView | EngineView
    files: tuple[Path, ...]
    if path and is_meant_as_engine(path):
        found, files = engines.view(path, measure, inputs or {}, device), (path,)
    elif isinstance(content, bytes) and content.startswith(MAGIC):
        found, files = engines.view(content, measure, inputs or {}, device), ()
    else:
        loaded = model_files.load(content)
        found, files = models.view(loaded.model), loaded.files
    if html is not None:
        model_files.refuse_overwriting(html, files)
        write_file(html, pages.page(found, path.name if path else found.kind).encode(), sources_of(files))
    return found
