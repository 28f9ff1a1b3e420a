"""Lets a rank of `in_place_trainer.py` kill or stop itself at a named moment.

The chaos run writes a trigger into the job's directory `triggers`. The first rank that matches the
trigger removes it, and acts on it. Outside a chaos run this module does nothing.
"""

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import distributed

if TYPE_CHECKING:
    from chaos.inside.counter import note
else:
    from counter import note

_PAUSE_SECONDS, _MAX_PAUSE_STEPS = 0.02, 20
_RECORD_BYTES = 512
_step: Callable[[], int] = lambda: 1 << 30  # noqa: E731 - a set-up is later than any step


def set_up() -> None:
    """Call it before State, inside which a joiner gets its state."""
    if "CHAOS_JOB" not in os.environ:
        return
    from paceline.train.in_place.live_group import LiveGroup
    from paceline.train.peers import Peers
    from paceline.train.saving.saver import Saver
    from paceline.train.storage.disk import Draft

    if os.environ.get("PACELINE_JOIN") == "1":
        _reach("set-up")
    _before(LiveGroup, "__init__", "formation")
    _before(Saver, "regroup", "new group")
    _before(Peers, "send", "send")
    _before(Peers, "receive", "receive")
    _before(Saver, "summarize", "snapshot")
    _before(Draft, "publish", "checkpoint")
    wait = LiveGroup.wait

    def watched_wait(live: Any, work: Any) -> None:
        is_in_backward = torch._C._current_graph_task_id() >= 0
        _reach("all-reduce" if is_in_backward else "other collective")
        wait(live, work)
        # Another rank has got its result, and this rank has lost a peer just before that.
        if is_in_backward and _take("behind"):
            deadline = time.monotonic() + 10
            while not live.is_aborted and time.monotonic() < deadline:
                time.sleep(0.01)
            raise RuntimeError("the connection was closed by a peer")

    setattr(LiveGroup, "wait", watched_wait)  # noqa: B010


def watch(state: Any, net: Any, optimizer: Any) -> None:
    """Notes this rank's start and each of its commits."""
    global _step
    if "CHAOS_JOB" not in os.environ:
        return
    _step, first, rank = lambda: state.step, state.step, distributed.get_rank()
    job, commit = Path(os.environ["CHAOS_JOB"]), type(state)._advance_to

    def updates() -> int:
        return max((int(each["step"]) for each in optimizer.state.values()), default=0)

    who = note("start", rank=rank, step=first, updates=updates())
    record = os.open(job / f"progress-{who['round']}-{rank}", os.O_WRONLY | os.O_CREAT)

    def watched_commit(self: Any, *given: Any, **named: Any) -> None:
        now = {"step": given[0], "steps": given[0] - first, "updates": updates()}
        sizes = {"size": distributed.get_world_size(), "present": self._peers.size}
        text = json.dumps({**who, **now, **sizes, "time": time.time()})
        os.pwrite(record, text.ljust(_RECORD_BYTES).encode(), 0)
        commit(self, *given, **named)
        _reach("commit")
        _keep_pace(job, self.step)

    # Paceline reads the source of what the loop calls, so only functions behind those are wrapped.
    type(state)._advance_to = watched_commit
    net.layers.register_forward_hook(
        lambda layers, *_: _reach("forward" if layers.training else "validation")
    )
    net.layers[0].weight.register_hook(lambda _: _reach("backward"))

    def on_state_dict(*_: object) -> None:
        if sys._getframe(2).f_globals["__name__"] == "__main__":
            _reach("evaluation")

    net.register_state_dict_pre_hook(on_state_dict)
    optimizer.register_step_pre_hook(lambda *_: _reach("reduced"))
    optimizer.register_step_post_hook(lambda *_: _reach("optimizer"))


def _keep_pace(job: Path, step: int) -> None:
    """Slows down beyond the step of the present fault, so that the next fault finds its step."""
    pace = json.loads((job / "pace").read_text())
    time.sleep(min(max(step - pace["until"], 0), _MAX_PAUSE_STEPS) * _PAUSE_SECONDS * pace["by"])


def _before(owner: Any, name: str, moment: str) -> None:
    real = getattr(owner, name)

    def watched(*given: Any, **named: Any) -> Any:
        _reach(moment)
        return real(*given, **named)

    setattr(owner, name, watched)


def _take(moment: str) -> dict[str, Any] | None:
    for path in Path(os.environ["CHAOS_JOB"], "triggers").glob(f"{moment}.*"):
        with contextlib.suppress(FileNotFoundError):
            trigger = dict(json.loads(path.read_text()))
            if trigger["rank"] in (None, distributed.get_rank()) and _step() >= trigger["step"]:
                path.unlink()
                return trigger
    return None


def _reach(moment: str) -> None:
    if distributed.is_initialized() and (trigger := _take(moment)):
        note("fault", moment=moment, rank=distributed.get_rank(), step=_step())
        os.kill(os.getpid(), signal.SIGSTOP if trigger["hangs"] else signal.SIGKILL)
