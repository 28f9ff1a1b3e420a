"""Watches the script's process group from its start, which is before the script has a State.

Nothing here changes what a first member's collectives do. A joiner gets no real group at all.
"""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from .membership import JOIN_VARIABLE, VARIABLE
from .setup_record import SetupRecord

_COLLECTIVE = re.compile(r"_?(all|barrier|broadcast|gather|monitored|recv|reduce|scatter|send)")

record = SetupRecord()
record.obstacle = "the script imports paceline.train after init_process_group"
# It is set when the set-up is over, and is then told of each use of another process group.
on_other_group: Callable[[], None] | None = None


def install() -> None:
    if "torch" in sys.modules:
        _patch()
    else:
        sys.meta_path.insert(0, _AfterTorch())


def unsupported() -> str:
    """Returns why this system cannot recover in place. It relies on details of PyTorch."""
    release = tuple(map(int, re.findall(r"\d+", sys.modules["torch"].__version__)[:2]))
    is_supported = sys.platform == "linux" and release >= (2, 13)
    return "" if is_supported else "recovery in place needs Linux and PyTorch 2.13 or newer"


def collectives() -> list[str]:
    return list(filter(_COLLECTIVE.match, vars(sys.modules["torch.distributed"].ProcessGroup)))


class _AfterTorch:
    """Waits for the script to import PyTorch, because the script may set variables before that."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        if (spec := importlib.util.find_spec(name)) and (loader := spec.loader):
            real = loader.exec_module

            def exec_module(module: Any) -> None:
                del loader.exec_module
                real(module)
                _patch()

            setattr(loader, "exec_module", exec_module)  # noqa: B010
        return spec


def _patch() -> None:
    distributed = importlib.import_module("torch.distributed")
    if unsupported() or not distributed.is_available() or distributed.is_initialized():
        return
    record.obstacle = ""
    for name in collectives():
        real = getattr(distributed.ProcessGroup, name)
        setattr(distributed.ProcessGroup, name, _recorded(name, real))
    c10d = distributed.distributed_c10d
    real_rendezvous, set_default = c10d.rendezvous, c10d._update_default_pg

    def rendezvous(*arguments: Any, **named: Any) -> Any:
        if on_other_group:
            on_other_group()
        if os.environ.get(JOIN_VARIABLE):
            return iter([(distributed.HashStore(), 0, 1)])
        return real_rendezvous(*arguments, **named)

    def update_default(group: Any) -> None:
        set_default(group)
        is_nccl = "nccl" in c10d._world.pg_backend_config.get(group, "")
        if is_nccl and os.environ.get(VARIABLE) != "nccl":
            record.obstacle = "recovery in place is not turned on for NCCL"
        if group is not None and os.environ.get(JOIN_VARIABLE):
            importlib.import_module(f"{__package__}.joiner").begin(group)

    def new_group(*arguments: Any, **named: Any) -> Any:
        if on_other_group:
            on_other_group()
        return make_group(*arguments, **named)

    c10d.rendezvous, c10d._update_default_pg = rendezvous, update_default
    make_group, c10d._new_process_group_helper = c10d._new_process_group_helper, new_group


def _recorded(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    def collective(group: Any, *arguments: Any, **named: Any) -> Any:
        if str(sys._getframe(1).f_globals.get("__name__")).startswith("paceline.train."):
            return real(group, *arguments, **named)
        if on_other_group:
            on_other_group()
        work = real(group, *arguments, **named)
        if not on_other_group:
            record.note(name, (*arguments, *named.values()), work)
        return work

    return collective
