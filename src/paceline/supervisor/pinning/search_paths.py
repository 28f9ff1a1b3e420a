"""Finds where a command may take Python code from, without running any of it."""

import contextlib
import glob
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence

from ..inside.startup.pinned_commands import (
    is_python,
    scripts_of,
    shell_script,
    statements,
    text_of,
)
from ..inside.startup.pinned_snapshot import read
from .snapshot import SearchPaths

_MARKS_OF_PROJECT = (".git", "pyproject.toml", "setup.py")
_MAX_WORDS = 2000
_MAX_BASES = 16
_QUOTED = re.compile(r"""["']([^"'\n]+)["']""")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")


def search_paths_of(command: Sequence[str], env: Mapping[str, str], cwd: str) -> SearchPaths:
    known = {**env, "PWD": cwd}
    text = _VARIABLE.sub(lambda m: known.get(m[1] or m[2], m[0]), text_of(list(command), cwd))
    text = re.sub(r"(?<![\w/])~/", lambda _: known.get("HOME", "~") + "/", text)
    lines = statements(text)
    words = list(dict.fromkeys([*command, *(w for line in lines for w in line)]))[:_MAX_WORDS]
    bases = [cwd]
    for line in lines:
        for at, word in enumerate(line[:-1]):
            if word in ("cd", "pushd"):
                bases += _directories(os.path.join(base, line[at + 1]) for base in bases)
                del bases[_MAX_BASES:]
    paths = [os.path.join(base, word) for base in bases for word in words if "\0" not in word]
    files = [path for path in dict.fromkeys(paths) if _is_source(path)]
    searched = env.get("PYTHONPATH", "").split(os.pathsep)
    searched += [word for line in lines if "PYTHONPATH" in line for word in line]
    programs = [word for word in words if is_python(word)] or [command[0] if command else ""]
    roots = [
        *(os.path.dirname(os.path.realpath(file)) for file in files),
        *bases,
        *(os.path.join(base, entry) for base in bases for entry in searched if entry),
        *(directory for file in files for directory in _added_to_path(file, cwd)),
        *(each for name in {*programs, "python"} for each in _editable(name, env, cwd)),
    ]
    projects = filter(None, (_project_of(root) for root in roots[: len(files) + 1]))
    # The script may be a directory, or a shell script beside its Python code.
    scripts = [path for path in paths if os.path.isfile(os.path.join(path, "__main__.py"))]
    scripts += [os.path.dirname(p) for p in paths if p.endswith(".sh") and os.path.isfile(p)]
    files += [root for root in roots if _is_source(root)]
    # A script under an `etc` belongs to an installation, like conda's, and follows its upgrades.
    files += [path for path in scripts_of(list(command), cwd, shell_script) if "/etc/" not in path]
    return SearchPaths(tuple(files), _directories([*roots, *scripts]), _directories(projects))


def _directories(paths: Iterator[str] | list[str]) -> tuple[str, ...]:
    return tuple(path for path in dict.fromkeys(paths) if os.path.isdir(path))


def _text(path: str) -> str:
    with contextlib.suppress(OSError):
        if os.path.getsize(path) < 1 << 20:
            return os.fsdecode(read(path))
    return ""


def _is_source(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    if os.path.splitext(path)[1]:
        return path.endswith(".py")
    return bool(re.match(r"#!.*python|(?!#!)(?s:.*?)^(?:import|from) \w", _text(path), re.M))


def _added_to_path(script: str, cwd: str) -> Iterator[str]:
    """Guesses what a script adds to `sys.path`. An extra directory does no harm."""
    here = os.path.dirname(script)
    if "sys.path" not in (text := _text(script)):
        return
    for line in re.findall(r"sys\.path.*", text):
        for literal in _QUOTED.findall(line):
            if literal.strip("/") and "\0" not in literal:
                yield from (os.path.join(base, literal) for base in (cwd, here, f"{here}/.."))
    if re.search(r"dirname\(.*dirname|parent\.parent|parents\[|pardir", text):
        yield f"{here}/.."


def _project_of(directory: str) -> str:
    directory = os.path.realpath(directory)
    while directory != "/":
        if any(os.path.exists(os.path.join(directory, mark)) for mark in _MARKS_OF_PROJECT):
            return directory
        directory = os.path.dirname(directory)
    return ""


def _editable(program: str, env: Mapping[str, str], cwd: str) -> Iterator[str]:
    """Yields the source paths of the editable packages in this program's environment."""
    search = os.pathsep.join(os.path.join(cwd, each) for each in os.get_exec_path(env))
    found = os.path.join(cwd, program) if "/" in program else shutil.which(program, path=search)
    if not found:
        return
    prefix = os.path.dirname(os.path.dirname(found))
    for base in (prefix, f"{prefix}/local", f"{env.get('HOME', prefix)}/.local"):
        for packages in sorted(glob.glob(f"{glob.escape(base)}/lib/python*/*-packages")):
            with contextlib.suppress(OSError):
                for name in sorted(os.listdir(packages)):
                    yield from _named_in(packages, name)


def _named_in(packages: str, name: str) -> Iterator[str]:
    if name.endswith(".pth"):
        lines = _text(f"{packages}/{name}").splitlines()
        plain = (line.strip() for line in lines if not line.startswith(("#", "import")))
        yield from (os.path.join(packages, line) for line in plain if line)
    elif name.endswith(".py") and "editable" in name:
        for path in _QUOTED.findall(_text(f"{packages}/{name}")):
            if path.startswith("/") and path.count("/") > 1:
                yield from (path, f"{path}.py")
