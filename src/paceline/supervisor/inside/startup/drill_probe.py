"""Prints a summary of the state at each step of a PyTorch optimizer, for `paceline drill`.

`client/drill/states.py` reads the lines. This file is loaded by its path while the interpreter
starts, so it imports nothing of Paceline, and waits for the script to import PyTorch.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import zlib
from typing import Any

PREFIX = "paceline-drill "
_RANKS = 2  # that print; the second shows state that differs by rank
_TENSORS, _VALUES = 12, 512  # that are looked at, of an optimizer and of each tensor


def _watch(torch: Any) -> None:
    with contextlib.suppress(ImportError, AttributeError):  # too old for these hooks
        Probe(torch).register()


HOOKS = {"torch": _watch}


class Probe:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)
        self._batch: int | None = None
        self._before: dict[int, dict[str, Any]] = {}
        self._life = ""

    def register(self) -> list[Any]:
        hooks = importlib.import_module("torch.optim.optimizer")
        return [
            hooks.register_optimizer_step_pre_hook(self._before_step),
            hooks.register_optimizer_step_post_hook(self._after_step),
            self._torch.nn.modules.module.register_module_forward_pre_hook(self._before_forward),
        ]

    def _before_forward(self, module: Any, inputs: Any) -> None:
        """Takes the checksum of the first input since the last step, which stands for the batch."""
        torch = self._torch
        if self._is_compiling() or self._batch is not None:
            return
        if module.training and torch.is_grad_enabled():
            for each in inputs:
                if type(each) is torch.Tensor and not each.requires_grad:
                    # The probe must never be what makes a script fail.
                    with contextlib.suppress(Exception):
                        self._batch = zlib.crc32(str(_spread(each).tolist()).encode())
                    return

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if not self._is_compiling() and _rank() < _RANKS:
            with contextlib.suppress(Exception):
                self._before[id(optimizer)] = self._summary(optimizer)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if self._is_compiling() or not (before := self._before.pop(id(optimizer), None)):
            return
        self._life = self._life or os.urandom(4).hex()
        with contextlib.suppress(Exception):
            parameters = _parameters(optimizer)
            sizes = str([each.numel() for each in parameters]).encode()
            line = {
                "life": self._life,
                "rank": _rank(),
                "ranks": int(os.environ.get("WORLD_SIZE") or 1),
                "optimizer": f"{type(optimizer).__name__}-{zlib.crc32(sizes):x}",
                "sharded": any(hasattr(each, "to_local") for each in parameters),
                "batch": self._batch,
                "rates": [float(group.get("lr") or 0) for group in optimizer.param_groups[:4]],
                "before": before,
                "after": self._summary(optimizer),
            }
            # On a line of its own, also after a progress bar or where sys.stderr was replaced.
            os.write(2, f"\n{PREFIX}{json.dumps(line, separators=(',', ':'))}\n".encode())
        self._batch = None

    def _summary(self, optimizer: Any) -> dict[str, Any]:
        parameters = [each for each in _parameters(optimizer) if each.requires_grad]
        count = min(len(parameters), _TENSORS)
        chosen = [
            parameters[at * (len(parameters) - 1) // max(count - 1, 1)] for at in range(count)
        ]
        moments = [
            value
            for parameter in (chosen[0], chosen[-1])
            for _, value in sorted(optimizer.state.get(parameter, {}).items())
            if self._torch.is_tensor(value) and value.dim()
        ]
        return {"weights": list(map(_magnitude, chosen)), "moments": list(map(_magnitude, moments))}


def _rank() -> int:
    return int(os.environ.get("RANK") or 0)


def _parameters(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _spread(tensor: Any) -> Any:
    local = tensor.detach()
    flat = (local.to_local() if hasattr(local, "to_local") else local).reshape(-1)
    return flat[:: (len(flat) // _VALUES) | 1].cpu()


def _magnitude(tensor: Any) -> float:
    """Sums a sample. Unlike a hash, the sum stays close when a checkpoint rounds the values."""
    return float(f"{_spread(tensor).abs().double().sum().item():.8g}")
