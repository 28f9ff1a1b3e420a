"""A controller's own log, as text for people or as JSON lines for collectors."""

import json
import logging
import re
from typing import Any

from paceline.api.status import format_time

_CONTROL_CODES = re.compile(r"[\x00-\x1f\x7f-\x9f]+")


def fields(**values: Any) -> dict[str, Any]:
    """Returns the `extra` of a line, which the JSON format shows as separate keys."""
    return {"fields": {name: value for name, value in values.items() if value is not None}}


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # A message may quote a job's output, which must not look like separate lines of the log.
        return _CONTROL_CODES.sub(" ", super().formatMessage(record))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": format_time(record.created),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def use_format(name: str) -> None:
    handler = logging.StreamHandler()
    text = _Text("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_Json() if name == "json" else text)
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.captureWarnings(True)
