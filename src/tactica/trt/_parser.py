"""OnnxParser and its errors."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from tactica.errors import Error
from tactica.onnx_model import graphs
from tactica.onnx_model.reader import Recipe

from . import _model
from ._base import Flags, Sealed, required
from ._config import IBuilderConfig
from ._enums import ErrorCode
from ._logging import ILogger, reported
from ._network import INetworkDefinition


class ParserError(Sealed):
    def __init__(self, code: Any, text: str, node: int = -1, name: str = "", operator: str = "") -> None:
        self._code, self._text, self._node, self._name, self._operator = code, text, node, name, operator

    def code(self) -> Any:
        return self._code

    def desc(self) -> str:
        return self._text

    def file(self) -> str:
        return "tactica"

    def line(self) -> int:
        return 0

    def func(self) -> str:
        return "parse"

    def node(self) -> int:
        return self._node

    def node_name(self) -> str:
        return self._name

    def node_operator(self) -> str:
        return self._operator

    def __repr__(self) -> str:
        place = f"In node {self._node} with name: {self._name} and operator: {self._operator} ({self.func()})"
        return f"{place}: {self._code.name}: {self._text}"


def _errors_of(recipe: Recipe, text: str) -> list[ParserError]:
    """One for the first node of each operator that the message names."""
    named: dict[str, tuple[int, str, str]] = {}
    for index, node in enumerate(recipe.model.graph.node):
        if repr(graphs.label(node)) in text:
            named.setdefault(node.op_type, (index, node.name, node.op_type))
    unknown = [place for operator, place in named.items() if not _model.knows(operator)]
    if unknown:
        return [ParserError(ErrorCode.UNSUPPORTED_NODE, text, *place) for place in unknown]
    if named:
        return [ParserError(ErrorCode.INVALID_NODE, text, *next(iter(named.values())))]
    return [ParserError(ErrorCode.INVALID_GRAPH, text)]


class ErrorList(Sealed):
    num_errors = property(lambda self: len(self._errors))

    def __init__(self, logger: ILogger) -> None:
        self._logger = required(logger, ILogger, "logger")
        self._errors: list[ParserError] = []

    def get_error(self, index: int) -> ParserError | None:
        return self._errors[index] if 0 <= index < len(self._errors) else None

    def clear_errors(self) -> None:
        self._errors.clear()

    @contextlib.contextmanager
    def _noting(self, code: Any) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._errors.append(ParserError(code, str(error)))
            raise


class OnnxParser(ErrorList, Flags):
    def __init__(self, network: INetworkDefinition, logger: ILogger) -> None:
        super().__init__(logger)
        self._network = required(network, INetworkDefinition, "network")

    @reported(False)
    def parse(self, model: Any, path: str | os.PathLike[str] | None = None) -> bool:
        return self._parse(bytes(memoryview(model)), path or os.curdir)

    @reported(False)
    def parse_from_file(self, model: str | os.PathLike[str]) -> bool:
        return self._parse(os.fsdecode(model), None)

    def _parse(self, model: str | bytes, path: str | os.PathLike[str] | None) -> bool:
        with self._noting(ErrorCode.INVALID_GRAPH):
            self._check_empty()
        with self._noting(ErrorCode.MODEL_DESERIALIZE_FAILED):
            recipe = _model.read(model, path)
        try:
            self._network._fill(recipe)
        except Error as error:
            self._errors += _errors_of(recipe, str(error))
            raise
        return True

    def _check_empty(self) -> None:
        if self._network._tensors:
            raise Error("the network already holds a model or layers. Parse into a new network, and then add to it.")

    def supports_operator(self, op_name: str) -> bool:
        return _model.knows(op_name)

    def set_builder_config(self, builder_config: IBuilderConfig) -> bool:
        """Parsing does not depend on it."""
        required(builder_config, IBuilderConfig, "builder_config")
        return True

    def get_used_vc_plugin_libraries(self) -> list[str]:
        return []
