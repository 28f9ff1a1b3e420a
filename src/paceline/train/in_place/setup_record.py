"""Records the answers to the script's collectives during its set-up, and gives them to a joiner."""

from __future__ import annotations

import os
import pickle
import sys
import traceback
from typing import Any

_MAX_BYTES, _MAX_CALLS = 16 << 20, 1000
_GATHERING = ("allgather", "all_gather_single", "_allgather_base")
_SKIPPED = ("torch.", "paceline.")
CallSite = tuple[Any, ...]


def call_site() -> CallSite:
    """Identifies a call by the script's lines that lead to it. It is the same in every process."""
    found: list[tuple[str, int]] = []
    depth = 0
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        if not (module := str(frame.f_globals.get("__name__"))).startswith(_SKIPPED):
            found.append((os.path.basename(frame.f_code.co_filename), line))
            # What lies beyond the script's top level differs between a warm and a cold start.
            if module == "__main__" and frame.f_code.co_name == "<module>":
                depth = depth or len(found)
    return tuple(found[: depth or None])


def described(site: CallSite) -> str:
    return f"{site[0][0]}:{site[0][1]}" if site else "an unknown line"


def _outputs(name: str, arguments: tuple[Any, ...]) -> list[Any]:
    if name == "allgather":
        return list(arguments[0][0])
    return [arguments[0]] if name in _GATHERING else list(arguments[0])


def _is_repeatable(name: str, arguments: tuple[Any, ...]) -> bool:
    is_known = name in ("allreduce", "broadcast", *_GATHERING)
    if not is_known or getattr(arguments[-1], "asyncOp", True):
        return False
    return not any(each.is_sparse for each in _outputs(name, arguments))


class SetupRecord:
    def __init__(self) -> None:
        self.obstacle = ""  # why a joiner cannot be given these answers
        self.size_obstacle = ""  # why they are wrong for another number of ranks
        self.has_state = False  # from here on an answer may depend on the step
        self._answers: dict[tuple[str, CallSite], list[list[Any]]] = {}
        self._bytes = self._calls = 0
        self._previous: list[Any] = []

    def note(self, name: str, arguments: tuple[Any, ...], work: Any) -> None:
        if self.obstacle or "barrier" in name:
            return
        site = call_site()
        what = f"the script's {name.strip('_')} in {described(site)}"
        if self.has_state:
            self.obstacle = f"{what} runs between State and the first batch"
        elif not _is_repeatable(name, arguments):
            self.obstacle = f"{what} cannot be repeated for a rank that joins"
        else:
            self._calls += 1
            self._bytes += sum(each.nbytes for each in _outputs(name, arguments))
            if self._bytes > _MAX_BYTES or self._calls > _MAX_CALLS:
                self.obstacle = "the script's collectives before State are too many or too large"
                self._answers.clear()
                return
            if work is not None:
                work.wait()
            answer = [each.detach().to("cpu", copy=True) for each in _outputs(name, arguments)]
            self._answers.setdefault((name, site), []).append(answer)
            if name != "broadcast":
                self.size_obstacle = f"the answer to {what} depends on the number of ranks"

    def replay(self, name: str, arguments: tuple[Any, ...], rank: int) -> str:
        """Gives a collective the recorded answer. Returns why it cannot, or an empty string."""
        if "barrier" in name:
            return ""
        site = call_site()
        refusal = f"a rank that joins has no answer to its {name.strip('_')} in {described(site)}"
        if not (answers := self._answers.get((name, site))):
            return refusal
        previous, answer = self._previous, answers.pop(0)
        self._previous, outputs = answer, _outputs(name, arguments)
        is_sender = name == "broadcast" and arguments[1].rootRank == rank
        if is_sender and _replace_objects(previous, answer):
            return ""
        if [(t.shape, t.dtype) for t in outputs] != [(t.shape, t.dtype) for t in answer]:
            return refusal
        for output, value in zip(outputs, answer):
            output.data.copy_(value)
        return ""


def _replace_objects(sizes: list[Any], data: list[Any]) -> bool:
    """Gives the sender in `broadcast_object_list` the objects that its predecessor has sent."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "broadcast_object_list" and "object_tensor" in frame.f_locals:
            parts = data[0].split(sizes[0].tolist())
            frame.f_locals["object_list"][:] = [pickle.loads(bytes(p.tolist())) for p in parts]
            return True
    return False
