"""The checkpoints in a Hugging Face `output_dir`, each with a seal that says that it is whole.

The Trainer's own are checkpoint-STEP. Those that the callback adds are _checkpoint-STEP, a name
that the Trainer neither counts for `save_total_limit` nor pushes to the Hub.
"""

from __future__ import annotations

import contextlib
import json
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from . import checksums
from .ownership import Ownership
from .peers import say
from .rounds import Rounds, check_version

_VERSION = 1
_SEAL, _SEAL_DRAFT = "paceline.json", "paceline.new"
_NAME = re.compile(r"_?checkpoint-([0-9]+)")
_KEPT = 2


class Found(NamedTuple):
    round: int  # 0 without a seal
    step: int
    is_extra: bool  # and so it is the later of two at one step
    path: Path
    seal: dict[str, Any]


class Directory:
    """For rank 0."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        private_folder(folder).mkdir(parents=True, exist_ok=True)
        self.ownership = Ownership(private_folder(folder))
        self._round = 0

    def newest(self) -> Found | None:
        rounds, is_damaged = Rounds(self._folder), False
        rounds.check_turn()
        for each in self._contents():
            if rounds.is_void(each.round, each.step):
                continue
            if not each.seal.get("finite", True):
                say(f"{each.path} is passed over, because its weights are not finite")
            elif damage := _damage(each):
                say(f"{each.path} is damaged: {damage}")
                is_damaged |= "files" in each.seal
            else:
                return each
        if is_damaged:
            raise RuntimeError(
                f"no checkpoint in {self._folder} is whole; move them away to start from step 0"
            )
        return None

    def take_over(self, step: int) -> None:
        seen = [each.round for each in self._contents()]
        self._round = Rounds(self._folder).take_over(seen, step, record=True)

    def is_superseded(self) -> bool:
        return Rounds(self._folder).latest > self._round

    def seal(self, path: Path, facts: dict[str, Any]) -> None:
        files = {}
        for file in sorted(path.rglob("*")):
            if file.is_file() and file.name not in (_SEAL, _SEAL_DRAFT):
                checksums.sync(file)
                files[str(file.relative_to(path))] = checksums.checksum(file)
        seal = {"version": _VERSION, "round": self._round, **facts, "files": files}
        checksums.write_json(path / _SEAL_DRAFT, seal)
        (path / _SEAL_DRAFT).replace(path / _SEAL)

    def prune(self, best: str | None) -> None:
        """Those that the script did not ask for, and those with NaN, must not pile up."""
        if self.is_superseded():
            return
        rounds, contents = Rounds(self._folder), self._contents()
        finite = [each for each in contents if each.seal.get("finite", True)]
        usable = [each for each in finite if not rounds.is_void(each.round, each.step)]
        unwanted = [each for each in usable[_KEPT:] if each.is_extra]
        unwanted += [each for each in contents if each not in finite][1:]
        for each in unwanted:
            if each.path.name != Path(best or "").name:
                shutil.rmtree(each.path, ignore_errors=True)

    def _contents(self) -> list[Found]:
        """Newest first."""
        found = []
        for path in self._folder.iterdir():
            if name := _NAME.fullmatch(path.name):
                seal: dict[str, Any] = {"round": 0}
                with contextlib.suppress(FileNotFoundError, ValueError):
                    seal = json.loads((path / _SEAL).read_bytes())
                    check_version(seal, path, _VERSION)
                found.append(
                    Found(seal["round"], int(name[1]), bool(seal.get("extra")), path, seal)
                )
        return sorted(found, key=lambda each: each[:4], reverse=True)


def private_folder(folder: Path) -> Path:
    return folder / "_paceline"


def publish(draft: Path, folder: Path) -> Path:
    """Gives an extra checkpoint its name."""
    path = folder / f"_{draft.name}"
    shutil.rmtree(path, ignore_errors=True)
    draft.rename(path)
    checksums.sync(folder)
    return path


def _damage(found: Found) -> str:
    if "files" in found.seal:
        files = found.seal["files"].items()
        return next(filter(None, (checksums.damage(found.path / n, f) for n, f in files)), "")
    try:
        json.loads((found.path / "trainer_state.json").read_bytes())  # which is written last
    except (FileNotFoundError, ValueError):
        return "it was not written to its end"
    return ""
