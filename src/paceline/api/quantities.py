"""Kubernetes quantities: `2`, `500m`, `1.5Gi`, `1e3`."""

import re
from decimal import ROUND_UP, Decimal

_SUFFIXES = {
    **{
        name: Decimal(1000) ** power
        for power, name in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)
    },
    **{name + "i": Decimal(1024) ** power for power, name in enumerate("KMGTPE", 1)},
}
_QUANTITY = re.compile(
    r"\+?([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})([eE][-+]?[0-9]{1,2}|[a-zA-Z]*)"
)
_MOST, _LEAST = Decimal(2**63 - 1), _SUFFIXES["n"]


def parse_quantity(value: str | int | float | None) -> Decimal:
    """Returns the amount. Raises ValueError for an invalid or a negative quantity."""
    match = _QUANTITY.fullmatch(str(value))
    if match and match[2][-1:].isdigit():
        return _in_range(Decimal(match[0]))
    if match and match[2] in _SUFFIXES:
        return _in_range(Decimal(match[1]) * _SUFFIXES[match[2]])
    shown = "an empty value" if value is None else f"{value!r:.80}"
    raise ValueError(f"{shown} is not a quantity; write it like 2, 500m or 4Gi")


def _in_range(amount: Decimal) -> Decimal:
    """Caps and rounds up as Kubernetes does, so that the amount fits Decimal's 28 digits."""
    amount = min(amount, _MOST)
    rounded = amount.quantize(_LEAST, ROUND_UP)
    return amount if rounded == amount else rounded


def format_quantity(amount: Decimal) -> str:
    for suffix in ("Ti", "Gi", "Mi"):
        if amount >= _SUFFIXES[suffix] and amount % _SUFFIXES[suffix] == 0:
            return f"{amount / _SUFFIXES[suffix]:.0f}{suffix}"
    return f"{amount.normalize():f}"
