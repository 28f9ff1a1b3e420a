"""The type of a JSON object, for every package that may import from outside itself."""

from typing import Any

Json = dict[str, Any]
