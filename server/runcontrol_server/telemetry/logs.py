"""Logging, for the server and its workers: one record a line, on standard error."""

import json
import logging
import os
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from types import CodeType
from typing import Any

from runcontrol_server.telemetry import redaction
from runcontrol_server.telemetry.libraries import is_library

log = logging.getLogger("runcontrol")

# The options reach the workers through the environment.
_FORMAT, _LEVEL, _CONTENT = "RUNCONTROL_LOG_FORMAT", "RUNCONTROL_LOG_LEVEL", "RUNCONTROL_LOG_CONTENT"
_TRACEBACKS = "RUNCONTROL_FULL_TRACEBACKS"
# These loggers never log a run's content, so their messages are not masked.
_WITHOUT_CONTENT = "runcontrol", "opentelemetry.exporter"
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
_LONGEST = 32 * 1024
_UNFORMATTABLE = "A log record could not be written"

# Gives the fields of the run whose code is logging. A worker sets it.
run_fields: Callable[[], Mapping[str, str]] = dict


def shows_content() -> bool:
    return os.environ.get(_CONTENT) == "1"


def _calling_code(wanted: Callable[[CodeType], bool]) -> CodeType | None:
    return next(
        (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)) if wanted(frame.f_code)), None
    )


def _short(text: str) -> str:
    """Keeps both ends, since a traceback's point is its last line."""
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} [cut] {text[-_LONGEST // 2 :]}"


def _escaped(text: str) -> str:
    """No line break or terminal control gets through."""
    return (
        text
        if text.isprintable()
        else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    )


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._content = shows_content()
        self._full_tracebacks = self._content or os.environ.get(_TRACEBACKS) == "1"

    def format(self, record: logging.LogRecord) -> str:
        fields = self._fields(record)
        if self._as_json:
            return json.dumps(fields, separators=(",", ":"))
        head = " ".join(fields.pop(name) for name in ("time", "level", "logger", "message"))
        below = fields.pop("traceback", "").split("\n")
        pairs = "".join(f" {name}={json.dumps(value, ensure_ascii=False)}" for name, value in fields.items())
        return "\n    ".join(map(_escaped, [head + pairs, *filter(None, below)]))

    def _fields(self, record: logging.LogRecord) -> dict[str, Any]:
        # What the agent's own code logs is its author's choice. A library logs whatever passes through it.
        whole = self._content or record.name.startswith(_WITHOUT_CONTENT) or not _from_library(record)
        fields: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": _short(record.getMessage() if whole else _literal_message(record)),
            **run_fields(),
        }
        if whole:
            for name, value in vars(record).items():
                if name not in _STANDARD and not (isinstance(value, str) and not value):
                    plain = isinstance(value, int) or (isinstance(value, float) and value - value == 0)
                    fields.setdefault(name, value if plain else _short(str(value)))
        if record.exc_info and (error := record.exc_info[1]) is not None:
            text = (
                "".join(traceback.format_exception(error))
                if self._full_tracebacks
                else redaction.describe(error)
            )
            fields["traceback"] = _short(text)
        return fields


def _from_library(record: logging.LogRecord) -> bool:
    # uvloop has no frames of its own, so its records seem to come from whoever runs the loop.
    return record.name == "asyncio" or is_library(record.pathname)


def _literal_message(record: logging.LogRecord) -> str:
    if record.name == "asyncio":
        # Its messages are put together far from the call, and start with their fixed part.
        return f"{re.split(r'[^A-Za-z ]', str(record.msg), maxsplit=1)[0].strip()} {redaction.MASK}"
    code = _calling_code(
        lambda caller: (caller.co_filename, caller.co_name) == (record.pathname, record.funcName)
    )
    return redaction.literal_part(record.getMessage(), code)


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    def handleError(self, record: logging.LogRecord) -> None:
        """The stock method prints the record's arguments."""
        if record.msg is not _UNFORMATTABLE:
            log.error(_UNFORMATTABLE, extra={"source": f"{record.pathname}:{record.lineno}"})


def _log_warning(message: Warning | str, category: type[Warning], filename: str, line: int, *_: Any) -> None:
    text = str(message)
    if not shows_content():
        code = _calling_code(
            lambda caller: caller.co_filename != __file__ and "warnings.py" not in caller.co_filename
        )
        text = redaction.literal_part(text, code)
    log.warning("%s: %s", category.__name__, text, extra={"source": f"{filename}:{line}"})


def _log_uncaught(details: Any) -> None:
    if not isinstance(details.exc_value, SystemExit):
        log.error("An exception in a thread or a finaliser was not caught", exc_info=details.exc_value)


def choose(format: str, level: str, content: bool, full_tracebacks: bool = False) -> None:
    """Configures this process, and those that it starts."""
    os.environ.update({_FORMAT: format, _LEVEL: level, _CONTENT: str(int(content))})
    os.environ[_TRACEBACKS] = str(int(full_tracebacks))
    configure()


def configure() -> None:
    format = os.environ.get(_FORMAT, "auto")
    handler = _Handler()
    handler.setFormatter(_Formatter(format == "json" or (format == "auto" and not sys.stderr.isatty())))
    log.setLevel(os.environ.get(_LEVEL, "info").upper())
    logging.basicConfig(level=max(log.level, logging.WARNING), handlers=[handler])
    # Python would print these itself, in full.
    warnings.showwarning = _log_warning  # type: ignore[assignment]
    threading.excepthook = sys.unraisablehook = _log_uncaught
