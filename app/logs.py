"""The log of the server and its workers: lines of text or of JSON, with the request's id."""

import json
import logging
import os
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, Literal

LogFormat = Literal["text", "json"]

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_FORMAT_VARIABLE = "GRAPHKILN_LOG_FORMAT"


def with_fields(**fields: Any) -> dict[str, Any]:
    """For a logger's `extra`: values that stay apart from the message."""
    return {"fields": fields}


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    fields = {"request_id": request_id.get(), **getattr(record, "fields", {})}
    return {name: value for name, value in fields.items() if value is not None}


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        pairs = (f"{name}={json.dumps(value)}" for name, value in _fields(record).items())
        return " ".join([self.formatTime(record), record.levelname, record.message, *pairs])


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "pid": record.process,
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure(log_format: LogFormat | None = None) -> None:
    """The server names the format, and the workers that it starts inherit it."""
    if log_format:
        os.environ[_FORMAT_VARIABLE] = log_format
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if os.environ.get(_FORMAT_VARIABLE) == "json" else _Text())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("graphkiln").setLevel(logging.INFO)
