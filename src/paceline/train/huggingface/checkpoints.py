"""Lists and prunes the checkpoints in an `output_dir`. Our manifest marks each as complete.

The Trainer's own checkpoints are checkpoint-STEP. The callback adds _checkpoint-STEP, a name that
the Trainer neither counts for `save_total_limit` nor pushes to the Hub.
"""

from __future__ import annotations

import contextlib
import json
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from ..messages import log
from ..patching import Patches, overridden
from ..storage import checksums
from ..storage.ownership import DirectoryLock
from ..storage.rounds import Rounds, check_version

_VERSION = 1
_MANIFEST, _MANIFEST_DRAFT = "paceline.json", "paceline.new"
_NAME = re.compile(r"_?checkpoint-([0-9]+)")
_KEPT = 2


class Checkpoint(NamedTuple):
    round: int  # 0 without a manifest
    step: int
    is_extra: bool  # and so it is the later of two at one step
    path: Path
    manifest: dict[str, Any]


class CheckpointStore:
    """The checkpoints of one run. Only one rank at a time uses it, and usually that is rank 0."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.round = 0

    def newest(self) -> Checkpoint | None:
        rounds, is_damaged = Rounds(self._directory), False
        rounds.check_turn()
        for each in self._contents():
            if rounds.is_stale(each.round, each.step):
                continue
            if not each.manifest.get("finite", True):
                log(f"{each.path} is skipped, because its weights are not finite")
            elif damage := _damage(each):
                log(f"{each.path} is damaged: {damage}")
                is_damaged |= "files" in each.manifest
            else:
                return each
        if is_damaged:
            raise RuntimeError(
                f"no checkpoint in {self._directory} is intact; move them away to start from step 0"
            )
        return None

    def take_over(self, step: int) -> None:
        seen = [each.round for each in self._contents()]
        self.round = Rounds(self._directory).take_over(seen, step, record=True)

    def is_superseded(self) -> bool:
        return Rounds(self._directory).latest > self.round

    def write_manifest(self, path: Path, metadata: dict[str, Any]) -> None:
        files = {}
        for file in sorted(path.rglob("*")):
            if file.is_file() and file.name not in (_MANIFEST, _MANIFEST_DRAFT):
                checksums.sync(file)
                files[str(file.relative_to(path))] = checksums.checksum(file)
        manifest = {"version": _VERSION, "round": self.round, **metadata, "files": files}
        checksums.write_json(path / _MANIFEST_DRAFT, manifest)
        (path / _MANIFEST_DRAFT).replace(path / _MANIFEST)

    def check_complete(self, draft: Path) -> None:
        """Raises if a checkpoint that one rank has written alone lacks a file."""
        if not any(draft.rglob("*model*")):
            raise RuntimeError("the Trainer has not written the weights on this rank")
        usual = next((each.manifest for each in self._contents() if each.is_extra), {})
        for name in usual.get("files", ()):
            if not (name.startswith(("rng_state", "paceline_")) or (draft / name).exists()):
                raise RuntimeError(f"the Trainer has not written {name} on this rank")

    def prune(self, best: str | None) -> None:
        """Removes old extra checkpoints, and all but the newest checkpoint with NaN."""
        if self.is_superseded():
            return
        rounds, contents = Rounds(self._directory), self._contents()
        finite = [each for each in contents if each.manifest.get("finite", True)]
        usable = [each for each in finite if not rounds.is_stale(each.round, each.step)]
        unwanted = [each for each in usable[_KEPT:] if each.is_extra]
        unwanted += [each for each in contents if each not in finite][1:]
        for each in unwanted:
            if each.path.name != Path(best or "").name:
                shutil.rmtree(each.path, ignore_errors=True)

    def _contents(self) -> list[Checkpoint]:
        """Returns the checkpoints, newest first."""
        found = []
        for path in self._directory.iterdir():
            if name := _NAME.fullmatch(path.name):
                manifest: dict[str, Any] = {"round": 0}
                with contextlib.suppress(FileNotFoundError, ValueError):
                    manifest = json.loads((path / _MANIFEST).read_bytes())
                    check_version(manifest, path, _VERSION)
                is_extra = bool(manifest.get("extra"))
                found.append(Checkpoint(manifest["round"], int(name[1]), is_extra, path, manifest))
        return sorted(found, key=lambda each: each[:4], reverse=True)


def private_directory(directory: Path) -> Path:
    return directory / "_paceline"


def lock(directory: Path) -> DirectoryLock:
    private_directory(directory).mkdir(parents=True, exist_ok=True)
    return DirectoryLock(private_directory(directory))


def write_extra(trainer: Any, drafts: Path) -> Path:
    """Has the Trainer write a checkpoint in `drafts`, and returns its path."""
    # So that it is whole, and neither rotates, nor is pushed, nor counts as the best checkpoint.
    apart: dict[str, Any] = {"save_total_limit": None, "push_to_hub": False, "save_strategy": "no"}
    apart |= {"save_only_model": False, "output_dir": str(drafts)}  # where TRL adds a model card
    drafts.mkdir(parents=True, exist_ok=True)
    with overridden(trainer.args, **apart), Patches() as patches:
        patches.add(trainer, "_get_output_dir", lambda *_, **__: str(drafts))
        type(trainer)._save_checkpoint(trainer, trainer.model_wrapped, None)
    return drafts / f"checkpoint-{trainer.state.global_step}"


def publish(draft: Path, directory: Path) -> Path:
    """Gives an extra checkpoint its name."""
    path = directory / f"_{draft.name}"
    shutil.rmtree(path, ignore_errors=True)
    draft.rename(path)
    checksums.sync(directory)
    return path


def _damage(found: Checkpoint) -> str:
    if "files" in found.manifest:
        files = found.manifest["files"].items()
        return next(filter(None, (checksums.damage(found.path / n, f) for n, f in files)), "")
    try:
        json.loads((found.path / "trainer_state.json").read_bytes())  # which is written last
    except (FileNotFoundError, ValueError):
        return "it was not written completely"
    return ""
