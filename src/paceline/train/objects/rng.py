"""Saves and restores the global generators of `random`, NumPy and PyTorch."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch


def capture(*, portable: bool = True) -> dict[str, Any]:
    """Returns their states. Only a portable state loads with `weights_only`, but it is slower."""
    state = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if "numpy.random" in sys.modules:
        state["numpy"] = sys.modules["numpy.random"].get_state(legacy=False)
    # Only this rank's own device: asking another would make a context there.
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return made_portable(state) if portable else state


def made_portable(state: dict[str, Any]) -> dict[str, Any]:
    if (plain := state.get("numpy")) is None:
        return state
    inner = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in plain["state"].items()}
    return {**state, "numpy": {**plain, "state": inner}}


def are_equal(state: Any, other: Any) -> bool:
    """Compares two results of `capture`, or two of their parts."""
    if isinstance(state, dict):
        return state.keys() == other.keys() and all(are_equal(state[k], other[k]) for k in state)
    if isinstance(state, torch.Tensor):
        return bool(state.equal(other))
    return bool(state.tobytes() == other.tobytes() if hasattr(state, "tobytes") else state == other)


def restore(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if "numpy" in state:
        __import__("numpy").random.set_state(state["numpy"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


def detached(state: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy that does not refer to the snapshot or the file that held the state."""
    return {name: v.clone() if isinstance(v, torch.Tensor) else v for name, v in state.items()}
