"""Keeps the set-up of a joiner or a spare from damaging files while the other ranks train."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

from ..patching import overridden

_CODE = re.compile(r"\.(so(\.[\d.]+)?|pyc)$")
_DISPOSABLE = re.compile(r"\.lock$|/__pycache__/|^/(dev/(?!shm/)|proc/)")
_REMOVES_TREE = re.compile(r"\brm\s+(-\S+\s+)*-(\w*[rR]|-recursive)")


def in_use() -> list[str]:
    """Returns the regular files that this process has mapped or has open for reading."""
    found: set[str] = set()
    with contextlib.suppress(OSError):
        maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
        found.update(line[line.index("/") :] for line in maps.splitlines() if "/" in line)
        for number in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                if not fcntl.fcntl(int(number), fcntl.F_GETFL) & (os.O_WRONLY | os.O_APPEND):
                    found.add(os.readlink(f"/proc/self/fd/{number}"))
    return sorted(path for path in found if not _CODE.search(path) and os.path.isfile(path))


def guard(
    files: list[str],
    directories: list[str],
    refuse: Callable[[str], NoReturn],
    *,
    every_file: bool = False,
) -> Callable[[], None]:
    """Calls `refuse` before this process damages shared data. Returns a function that ends this.

    The process may not overwrite or remove `files`, remove anything in `directories`, or remove a
    tree, because a loader may open the files of any tree later. With `every_file`, which is for a
    spare, it may overwrite or remove no file. It may always append, and change what it has created.
    """
    used, kept = set(map(os.path.realpath, files)), set(map(os.path.realpath, directories))
    created: set[str] = set()
    pid, patches = os.getpid(), contextlib.ExitStack()

    def check(verb: str, path: str) -> None:
        around = {path, *map(str, Path(path).parents)}
        if not os.path.lexists(path):
            created.add(path)
        elif not around & created:
            is_tree = verb == "remove" and os.path.isdir(path) and bool(os.listdir(path))
            is_kept = verb == "remove" and bool(around & kept)
            is_used = path in used or (every_file and os.path.isfile(path))
            if is_kept or ((is_used or is_tree) and not _DISPOSABLE.search(path)):
                refuse(f"the script's set-up would {verb} {path}, which other ranks may be using")

    def on_create(path: Any, _: Any = None, directory: int | None = None) -> None:
        if not os.path.lexists(path := _resolve(path, directory)):
            created.add(path)

    def on_write(path: Any, *_: Any) -> None:
        check("overwrite", os.path.realpath(_resolve(path)))

    def on_open(path: Any, _: Any, flags: int) -> None:
        if isinstance(path, int) or not flags & (os.O_WRONLY | os.O_RDWR):
            return
        if flags & os.O_TRUNC:
            on_write(path)
        elif flags & (os.O_APPEND | os.O_CREAT):
            on_create(path)
        elif not sys._getframe(2).f_globals.get("__name__", "").startswith("numpy."):
            on_write(path)  # `numpy.memmap` opens a file for writing by default, only to read it

    def on_remove(path: Any, directory: int | None = None) -> None:
        if os.path.lexists(path := _resolve(path, directory)):
            check("remove", path)

    def on_rename(source: Any, target: Any, source_in: int, target_in: int) -> None:
        on_remove(source, source_in)
        check("overwrite", _resolve(target, target_in))

    def on_command(command: Any) -> None:
        words = command if isinstance(command, (list, tuple)) else [command]
        if _REMOVES_TREE.search(text := " ".join(map(os.fsdecode, words))):
            refuse(f"the script's set-up would run `{text}` while other ranks train")

    def on_save(original: Any, file: Any) -> Any:
        if isinstance(file, (str, os.PathLike)):  # PyTorch opens it in C++, without an audit event
            hook("os.truncate", (file,))
        return original(file)

    handlers: dict[str, Callable[..., None]] = {
        "open": on_open,
        "os.mkdir": on_create,
        "os.truncate": on_write,
        "os.rename": on_rename,
        **dict.fromkeys(("os.remove", "os.rmdir", "shutil.rmtree"), on_remove),
        "os.system": on_command,
        "subprocess.Popen": lambda _, command, *rest: on_command(command),
    }

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers and os.getpid() == pid:  # a loader's worker outlives the set-up
            handlers[event](*arguments)

    writer = torch.serialization._open_zipfile_writer
    patches.enter_context(
        overridden(torch.serialization, _open_zipfile_writer=lambda file: on_save(writer, file))
    )
    patches.callback(handlers.clear)  # Python cannot remove an audit hook
    sys.addaudithook(hook)
    return patches.close


def _resolve(path: Any, directory: int | None = None) -> str:
    """Returns the absolute path. If it names a symbolic link, that link is not followed."""
    if isinstance(path, int):
        return os.path.realpath(f"/proc/self/fd/{path}")
    start = f"/proc/self/fd/{directory}" if directory is not None and directory >= 0 else ""
    parent, name = os.path.split(os.path.join(start, os.fsdecode(path)).rstrip("/"))
    return os.path.normpath(os.path.join(os.path.realpath(parent), name))
