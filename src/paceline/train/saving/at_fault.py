"""Lets one surviving rank save the last finished step, with no collective.

Weights and optimizer states are equal on all ranks, and stay unchanged until the next update. The
rest, such as generators and the position in the data, differs by rank. So each rank writes that
part to its journal after every step, and the survivor reads the part of the dead rank there.

A rank may die after it has sent its gradients, so that only the others finish the step. For that
case each rank also writes an entry before its backward pass. That entry stands for the step's end
only if the survivor's part has not changed since its own such entry, and the parts of both ranks
have so far changed after the same steps. `history` is a checksum of those steps.
"""

from __future__ import annotations

import contextlib
import copy
import os
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import sigterm
from ..messages import log, log_once
from ..objects import dtensor, fingerprints
from ..peers import Peers
from .journal import Entry, Journal, dumps

SWITCH_VARIABLE = "PACELINE_SAVE_AT_FAULT"
STATISTICS = "statistics"  # the key of values that need not be exactly those of the step's end
BUFFERS = "buffers"  # the key of a rank's changing buffers, by the id of each layer's `_buffers`
_CHEAP_SECONDS, _COST_SHARE = 0.002, 1 / 100  # of one entry
_RETRY_SHARE = 1 / 5000
_FIRST_SCANS, _SCAN_SHARE = 4, 1 / 500  # after those steps, the share of the time for scans
_JOURNAL_WAIT_SECONDS, _POLL_SECONDS = 0.25, 0.02
# After SIGTERM, a rank counts as blocked when it has not advanced for a few times its step.
_BLOCKED_STEPS, _MIN_BLOCKED_SECONDS, _MAX_BLOCKED_SECONDS = 2, 1.0, 10.0
_SAMPLED_VALUES = 256
_RANK_SPECIFIC_OPTIMIZERS = ("ZeroRedundancyOptimizer", "PostLocalSGDOptimizer")


class _Step(NamedTuple):
    """A finished step that can still be saved."""

    number: int
    entry: Entry
    earliest: int  # the first serial of an entry that may stand for `entry`
    versions: list[int]
    copies: list[tuple[Any, Any]]  # dicts and lists, each with a copy of its content


class FaultSaver:
    """Follows a trainer's steps. All ranks make the same calls, from `start` on."""

    def __init__(
        self,
        scan: Callable[[], object],
        capture: Callable[[], Any],
        write: Callable[..., Any],
        *,
        cheap_seconds: float | None = None,
    ) -> None:
        """`capture` quickly returns a dict with this rank's part, from the places that the slow
        `scan` has found and returned. `write` gets a step and the parts of all ranks, and returns
        the path of the checkpoint or None. An entry of up to `cheap_seconds` is always written.
        """
        self._find, self._capture, self._write = scan, capture, write
        self._cheap = _CHEAP_SECONDS if cheap_seconds is None else cheap_seconds
        self._journal: Journal | None = None
        self._step: _Step | None = None
        self._sample: list[Any] | None = None
        self._is_saving = False

    def start(
        self,
        directory: Path,
        peers: Peers,
        wrapper: Any,
        optimizers: list[Any],
        *,
        is_compared: bool = False,
    ) -> None:
        """Call it after the SIGTERM handler is set. `wrapper` is the model as it is trained.

        With `is_compared`, the caller checks that the ranks have equal weights, and saves each
        rank's buffers. Otherwise only DDP guarantees that.
        """
        self.close()
        self._peers, self._optimizers = peers, optimizers
        self._model = getattr(wrapper, "_orig_mod", wrapper)
        held = (p for each in optimizers for group in each.param_groups for p in group["params"])
        self._parameters = list({id(p): p for p in (*self._model.parameters(), *held)}.values())
        self._is_compared = is_compared or peers.size == 1
        self._gpu = next((each.device for each in self._parameters if each.is_cuda), None)
        is_untested = bool(self._gpu) and peers.size > 1
        is_on = os.environ.get(SWITCH_VARIABLE, "0" if is_untested else "1") != "0"
        if not all(peers.all_gather(is_on and self._is_replicated())):
            return
        self._journal = Journal(directory, peers)
        self._buffers = [
            (layer._buffers, name)
            for layer in self._model.modules()
            for name in sorted(layer._buffers.keys() - layer._non_persistent_buffers_set)
        ]
        self._initial: list[int] = []  # their fingerprints
        self._changing: set[int] = set()  # buffers
        self._found: object = None
        self._late_finds, self._next_scan = 0, 0.0
        self._count = self._number = self._history = self._earliest = 0
        self._latest, self._is_skipping = b"", False
        # On a busy machine, the clock overstates most entries. But only it shows a slow disk.
        self._cpu_seconds, self._clock_seconds = deque([0.0] * 12, 12), deque([0.0] * 32, 32)
        self._noted_at = self._recorded_at = time.monotonic()
        self._step_seconds = 0.0
        self._scan()
        sigterm.watch(self._save_if_blocked)

    def close(self, *, has_failed: bool = False) -> None:
        journal, self._journal, self._step = self._journal, None, None
        if journal:
            journal.close(remove=not has_failed)
            sigterm.watch(None)

    def before_backward(self) -> None:
        """Call it before a backward pass that exchanges gradients."""
        if self._journal and self._peers.size > 1:
            self._earliest = 2 * self._count + 1
            self._record(self._earliest)

    def before_update(self) -> None:
        """Call it before an optimizer's step."""
        if not self._journal:
            return
        if self._gpu:  # the exchange of gradients may never end
            torch.cuda.current_stream(self._gpu).synchronize()
        # A write to `.data` does not change a version.
        if self._step and self._have_sampled_weights_changed():
            self._stop("the script changes weights outside the optimizer's step")
        self.forget_step()

    def forget_step(self) -> None:
        """Call it before any other change that `note_step` cannot undo."""
        self._step = self._sample = None

    def note_step(self, number: int, changing: Iterable[Any]) -> None:
        """Notes a finished step. The next step may change the dicts and lists in `changing`."""
        self.forget_step()
        if not self._journal:
            return
        now, cost = time.monotonic(), max(min(self._cpu_seconds), min(self._clock_seconds))
        latest: bytes | None = self._latest
        if number != self._number:
            self._step_seconds, self._noted_at = now - self._noted_at, now
        self._count, self._number = self._count + 1, number
        self._is_skipping = cost > max(self._cheap, self._step_seconds * _COST_SHARE)
        self._is_skipping &= now < self._recorded_at + cost / _RETRY_SHARE  # it may be cheap again
        if not (is_late := self._count > _FIRST_SCANS) or now >= self._next_scan:
            self._sample = self._sample_weights()
            if self._scan() and is_late:  # each rank finds that after another step
                self._late_finds += 1
                self._earliest, latest = 2 * self._count, None
            self._next_scan = now + (time.monotonic() - now) / _SCAN_SHARE
        if entry := self._record(2 * self._count, latest):
            groups = [each.param_groups for each in self._optimizers]
            holders = [*changing, *groups, *(group for each in groups for group in each)]
            copies = [(each, each.copy()) for each in holders]
            self._step = _Step(number, entry, self._earliest, self._versions(), copies)

    def skip_step(self) -> None:
        """Notes a step at which a run cannot resume. The step before it may still be saved."""
        self._count += 1

    @contextlib.contextmanager
    def regular_save(self) -> Iterator[None]:
        """Marks a block in which the ranks may save together, so that a pause there is no fault."""
        self._is_saving = True
        try:
            yield
        finally:
            self._is_saving = False

    def on_exception(self, error: BaseException | None) -> None:
        is_stopped = isinstance(error, SystemExit) and error.code == sigterm.EXIT_CODE
        if not is_stopped:
            self._save()
        self.close(has_failed=not is_stopped)

    # Recording

    def _is_replicated(self) -> bool:
        is_ddp = isinstance(self._model, torch.nn.parallel.DistributedDataParallel)
        plain = torch.nn.Module.get_extra_state
        inner = (getattr(each, "optimizer", each) for each in self._optimizers)
        kinds = {type(each).__name__ for each in (*self._optimizers, *inner)}
        return (
            (self._is_compared or (is_ddp and not self._model.parameters_to_ignore))
            and all(type(each).get_extra_state is plain for each in self._model.modules())
            and kinds.isdisjoint(_RANK_SPECIFIC_OPTIMIZERS)
            and not any(map(dtensor.is_sharded, self._parameters))
            and not any(map(torch.nn.parameter.is_lazy, self._parameters))
        )

    def _scan(self) -> bool:
        """Finds the places that change during training. Returns whether it has found a new one."""
        found = (table.get(name) for table, name in self._buffers)
        now = [0 if each is None else fingerprints.of_tensor(each) for each in found]
        self._initial = self._initial or now
        self._changing |= {at for at, initial in enumerate(self._initial) if now[at] != initial}
        earlier, self._found = self._found, (self._find(), len(self._changing))
        return earlier != self._found

    def _record(self, serial: int, earlier: bytes | None = None) -> Entry | None:
        """Writes an entry. If its state differs from `earlier`, the history changes."""
        self._latest = b""
        if not self._journal or self._is_skipping:
            return None
        if self._gpu:
            torch.cuda.current_stream(self._gpu).synchronize()
        began, self._recorded_at = time.thread_time(), time.monotonic()
        try:
            part = self._capture()
            statistics = dumps(part.pop(STATISTICS, None))
            places = ((at, *self._buffers[at]) for at in sorted(self._changing))
            buffers = {at: table[name] for at, table, name in places}
            self._latest = dumps((part, buffers, self._late_finds))
            if earlier is not None and earlier != self._latest:
                self._history = hash((self._history, serial))
            entry = Entry(serial, self._history, self._latest, statistics)
            if self._peers.size > 1:
                self._journal.write(entry)
        except Exception as error:  # the script's objects may be of any kind
            self._stop(f"this rank's own state cannot be written at every step: {error}")
            return None
        self._cpu_seconds.append(time.thread_time() - began)
        self._clock_seconds.append(time.monotonic() - self._recorded_at)
        return entry

    def _stop(self, why: str) -> None:
        if self._peers.rank == 0:
            log_once(f"after a fault, training resumes from the last periodic save, because {why}")
        self.close()

    def _versions(self) -> list[int]:
        return [each._version for each in self._parameters]

    def _sample_weights(self) -> list[Any]:
        flat = (each.detach().reshape(-1) for each in self._parameters)
        return [each[:: len(each) // _SAMPLED_VALUES | 1].clone() for each in flat]

    def _have_sampled_weights_changed(self) -> bool:
        return bool(self._sample) and not all(
            map(torch.equal, self._sample or (), self._sample_weights())
        )

    # Saving

    def _save_if_blocked(self) -> None:
        """Runs in a thread after SIGTERM. A collective with a hung or cut-off rank never fails."""
        if journal := self._journal:
            journal.flush()
        seen = None
        while (
            self._journal
            and not self._is_skipping
            and seen != (seen := (self._count, self._earliest))
        ):
            wait = _BLOCKED_STEPS * self._step_seconds
            time.sleep(min(max(wait, _MIN_BLOCKED_SECONDS), _MAX_BLOCKED_SECONDS))
        if self._step:
            self._save(unless_saving=True)

    def _save(self, *, unless_saving: bool = False) -> None:
        with sigterm.main_thread_paused():
            step, journal = self._step, self._journal
            if journal and self._is_skipping and self._cheap:  # or snapshots are frequent
                log("the last step is not saved, because recording every step took too long")
            if not (step and step.number and journal) or (unless_saving and self._is_saving):
                return
            journal.flush()
            try:
                # The current stream may be blocked by a collective.
                with torch.cuda.stream(torch.cuda.Stream(self._gpu) if self._gpu else None):
                    path = self._save_step(step, journal)
            except Exception as error:  # the script must get the error of the fault
                log(f"cannot save step {step.number} after the fault: {error!r}")
                return
            if path:
                log(f"training was interrupted; step {step.number} is saved in {path}")

    def _save_step(self, step: _Step, journal: Journal) -> Any:
        if self._versions() != step.versions or self._have_sampled_weights_changed():
            return None
        if not (entries := self._entries(step, journal)):
            return None
        parts, buffers, finds = zip(*(pickle.loads(each.state) for each in entries))
        # DDP gives rank 0's buffers to all ranks before each step.
        is_shared = self._is_compared or self._model.broadcast_buffers or not any(buffers)
        if not is_shared or self._scan() or set(finds) != {self._late_finds}:
            log(f"cannot save step {step.number}, because a part of it was not recorded")
            return None
        if not journal.claim(step.number):
            return None
        for part, entry, own in zip(parts, entries, buffers):
            part[STATISTICS], part[BUFFERS] = pickle.loads(entry.statistics), {}
            for at, value in own.items():
                table, name = self._buffers[at]
                part[BUFFERS].setdefault(id(table), {})[name] = value
        with contextlib.ExitStack() as undo:
            for holder, content in step.copies:
                undo.callback(_fill, holder, copy.copy(holder))
                _fill(holder, content)
            for at, value in buffers[0].items():
                table, name = self._buffers[at]
                undo.callback(table.__setitem__, name, table[name])
                table[name] = value
            return self._write(step.number, list(parts))

    def _entries(self, step: _Step, journal: Journal) -> list[Entry] | None:
        """Returns every rank's entry for the end of the step. A slow rank may still write it."""
        found, deadline = [], time.monotonic() + _JOURNAL_WAIT_SECONDS
        for rank in range(self._peers.size):
            entry = step.entry if rank == self._peers.rank else _match(step, journal.read(rank))
            while not entry and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                entry = _match(step, journal.read(rank))
            if not entry:
                log(f"cannot save step {step.number}, because rank {rank} has not recorded it")
                return None
            found.append(entry)
        return found


def _match(step: _Step, entries: dict[int, Entry]) -> Entry | None:
    serial = max((each for each in entries if each <= step.entry.serial), default=-1)
    if serial < step.earliest:
        return None
    is_valid = serial == step.entry.serial or entries[serial].history == step.entry.history
    return entries[serial] if is_valid else None


def _fill(holder: Any, content: Any) -> None:
    holder.clear()
    (holder.update if isinstance(holder, dict) else holder.extend)(content)
