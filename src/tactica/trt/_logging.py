"""Loggers, and TensorRT's habit of logging a failure and returning None or False."""

from __future__ import annotations

import copy
import functools
import logging
import re
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from tactica.errors import Error, log

from . import _enums
from ._base import Callback, Object, Version8

_Method = TypeVar("_Method", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def log_line(tags: str, message: str) -> str:
    """A line of TensorRT's log. Names come from the model, so they may not steer the terminal."""
    text = _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], message)
    return f"[{time.strftime('%m/%d/%Y-%H:%M:%S')}] {tags} {text}"


class ILogger(Callback, Object):
    Severity = _enums.Severity
    INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE = _enums.Severity

    def log(self, severity: Any, msg: str) -> None:
        raise self._missing("log")


class Logger(ILogger):
    def __init__(self, min_severity: Any = ILogger.WARNING) -> None:
        self.min_severity = min_severity

    def log(self, severity: Any, msg: str) -> None:
        if severity <= self.min_severity:
            print(log_line(f"[TRT] [{'FEWIV'[severity]}]", msg), flush=True)


_listener: ContextVar[ILogger | None] = ContextVar("listener", default=None)


def severity_of(record: logging.LogRecord) -> Any:
    levels = ((logging.ERROR, ILogger.ERROR), (logging.WARNING, ILogger.WARNING), (logging.INFO, ILogger.INFO))
    return next((own for level, own in levels if record.levelno >= level), ILogger.VERBOSE)


def _divert(record: logging.LogRecord) -> bool:
    if (logger := _listener.get()) is None:
        return True
    token = _listener.set(None)  # The script's logger may itself write to Python's logging.
    try:
        logger.log(severity_of(record), record.getMessage())
    finally:
        _listener.reset(token)
    return False


log.addFilter(_divert)


def reported(failure: Any) -> Callable[[_Method], _Method]:
    """Send what tactica logs or raises during a method to `self._logger`, and return `failure` for an error."""

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def reporting(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
            token = _listener.set(self._logger)
            try:
                return method(self, *arguments, **keywords)
            except Error as error:
                self._logger.log(ILogger.ERROR, f"{method.__qualname__}: {error}")
                return copy.copy(failure)
            finally:
                _listener.reset(token)

        return cast(_Method, reporting)

    return decorate


def all_reported(kind: _Class) -> _Class:
    """Make each of a class's own public methods `reported`, with None for a failure."""
    for name, member in list(vars(kind).items()):
        if isinstance(member, Version8):
            member.member = reported(None)(member.member)
        elif name[0] != "_":
            setattr(kind, name, reported(None)(member))
    return kind
