"""trtexec's log: information goes to stdout, warnings and errors to stderr."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

from tactica import trt
from tactica.errors import log as logger
from tactica.trt._logging import log_line, severity_of


class Log(trt.ILogger):
    verbose = False

    def _write(self, tags: str, text: str) -> None:
        if tags[1] != "V" or self.verbose:
            for line in text.split("\n"):  # Each has the prefix, so that no name can pass for a verdict.
                print(log_line(tags, line), file=sys.stdout if tags[1] in "IV" else sys.stderr, flush=True)

    def info(self, *lines: str) -> None:
        for line in lines:
            self._write("[I]", line)

    def warn(self, text: str) -> None:
        self._write("[W]", text)

    def error(self, text: str) -> None:
        self._write("[E]", text)

    def log(self, severity: Any, msg: str) -> None:
        self._write(f"[{'FEWIV'[severity]}] [TRT]", msg)

    @contextlib.contextmanager
    def taking_over(self) -> Iterator[None]:
        """Whatever tactica logs meanwhile, on any thread, is written here instead."""

        def divert(record: logging.LogRecord) -> bool:
            self.log(severity_of(record), record.getMessage())
            return False

        level = logger.level
        logger.addFilter(divert)
        if self.verbose:
            logger.setLevel(logging.DEBUG)
        try:
            yield
        finally:
            logger.removeFilter(divert)
            logger.setLevel(level)
