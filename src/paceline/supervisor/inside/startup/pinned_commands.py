"""Guesses from the text of a command which Python files its programs may write.

Writes by Python are seen directly. Those by other programs are not, and no system tells an ordinary
user which process has changed a file. So such a change counts as the job's own if it was made while
a command of the job ran that names the file, or that is known to write source code.
"""

from __future__ import annotations

import os

from .pinned_snapshot import read

TYPE_CHECKING = False  # importing typing would slow the start of every Python process
if TYPE_CHECKING:
    from collections.abc import Callable

ANY, COPIES, NEW = "/any", "/copies", "/new"
_MAX_SCRIPT_BYTES = 1 << 18
_MAX_SCRIPTS = 20
_SHELL_ENDINGS = (".sh", ".bash", ".slurm", ".sbatch")
_BREAKS = str.maketrans(dict.fromkeys(";&|(){}`", "\n") | dict.fromkeys("\"'=:,<", " "))
_GENERATORS = {"make", "gmake", "cmake", "ninja", "bazel", "meson", "protoc", "grpc_tools.protoc"}
_GENERATORS |= {"buf", "flatc", "thrift", "swig", "patch", "ruff"}
_GIT_WRITES = {"checkout", "pull", "switch", "restore", "reset", "apply", "am", "merge", "rebase"}
_GIT_WRITES |= {"stash", "submodule", "clone", "cherry-pick", "revert"}
_COPIERS = {"cp", "mv", "rsync", "scp", "tar", "unzip", "rclone", "gsutil", "aws", "install", "ln"}
_READERS = {"echo", "printf", "cat", "ls", "test", "[", "[[", "head", "tail", "grep", "diff", "wc"}
_READERS |= {"md5sum", "sha256sum", "git", "nvidia-smi", "uname", "lscpu", "ldconfig", "sleep"}
_LAUNCHERS = {"torchrun", "accelerate", "deepspeed", "mpirun", "mpiexec", "horovodrun", "srun"}
_EDITORS = {"sed", "perl", "awk", "tee", "ed", "wget", "curl", "rm", "dd", "envsubst", *_COPIERS}
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "-c", "-ec", "-lc", "exec", "do", "then", "else"}


def text_of(command: list[str], cwd: str) -> str:
    """Returns the text of the command, and of the shell scripts that it names."""
    scripts = scripts_of(command, cwd, shell_script).values()
    return "\n".join([" ".join(command), *map(without_comments, scripts)])


def scripts_of(command: list[str], cwd: str, load: Callable[[str], str]) -> dict[str, str]:
    """Maps the path of each shell script that the command names, even indirectly, to its text."""
    texts, directories, seen, found = [" ".join(command)], [cwd], set(), {}
    for text in texts:
        for line in statements(without_comments(text)):
            if line[0] in _READERS or line[0] in _COPIERS:
                continue  # it names a script, but does not run it
            if line[0] in ("cd", "pushd") and line[1:] and len(directories) < _MAX_SCRIPTS:
                directories.append(os.path.join(cwd, line[-1]))
            for path in (path for word in line for path in _meanings(word, directories)):
                if path not in seen and len(texts) < _MAX_SCRIPTS:
                    seen.add(path)
                    if script := load(path):
                        found[path] = script
                        texts.append(script)
                        directories.append(os.path.dirname(path))
    return found


def _meanings(word: str, directories: list[str]) -> list[str]:
    """Guesses the paths for a word like `$DIR/env.sh`, from the directories that we know."""
    plain = os.path.join(directories[0], word.lstrip("/") if word.startswith("//") else word)
    if not word.endswith(_SHELL_ENDINGS) or os.path.isfile(plain):
        return [plain]
    rest = word.partition("/")[2] if word.startswith(("$", "/")) else word
    return [plain, *(os.path.join(directory, rest) for directory in directories)]


def shell_script(path: str, data: bytes | None = None) -> str:
    """Returns the file's text if it is a shell script. `data` replaces the content on disk."""
    try:
        if data is None:
            if path.endswith(".py") or not 0 < os.stat(path).st_size < _MAX_SCRIPT_BYTES:
                return ""
            data = read(path) if os.path.isfile(path) else b""
    except (OSError, ValueError):
        return ""
    text = os.fsdecode(data)
    first = text.partition("\n")[0]
    is_shell = first.startswith("#!") and not _SHELLS.isdisjoint(first.replace("/", " ").split())
    return text if is_shell or path.endswith(_SHELL_ENDINGS) else ""


def without_comments(text: str) -> str:
    return "\n".join(line for line in text.splitlines() if not line.lstrip().startswith("#"))


def statements(text: str) -> list[list[str]]:
    lines = text.replace("\\\n", " ").translate(_BREAKS).replace(">", " > ").splitlines()
    return [words for words in map(str.split, lines) if words]


def is_python(word: str) -> bool:
    return word.rpartition("/")[2].rstrip("0123456789.") == "python"


def write_targets(text: str) -> set[str]:
    """Returns the names that a command may write, and some of ANY, COPIES and NEW."""
    found: set[str] = set()
    named: set[str] = set()
    edits = False
    for statement in statements(text):
        names = [word.rstrip("/").rpartition("/")[2] for word in statement]
        names = [name for name in names if name not in _SHELLS]
        targets = {names[at + 1] for at, name in enumerate(names[:-1]) if name == ">"}
        found |= {name for name in targets if name.endswith((".py", *_SHELL_ENDINGS))}
        edits |= any(name.startswith("$") for name in targets)
        is_git = "git" in names and not _GIT_WRITES.isdisjoint(names)
        runs_python = any(is_python(name) or name in _LAUNCHERS for name in names)
        tools = set(names[:3] if runs_python else names)
        only_reads = not names or names[0] in _READERS
        if is_git or not (only_reads or _GENERATORS.isdisjoint(tools)):
            found.add(ANY)
        if runs_python or only_reads:
            continue
        found.add(NEW)
        edits |= not _EDITORS.isdisjoint(names)
        sources = {name for name in names if name.endswith(".py")}
        if names[0] in _EDITORS:  # anywhere else, a shell script is named in order to run it
            sources |= {name for name in names if name.endswith(_SHELL_ENDINGS)}
        if names[0] in ("export", "local") or names[0].isupper():
            named |= sources  # perhaps as the value of a variable, which an editor is given
        if not _COPIERS.isdisjoint(names):
            # Of the files that it names, only the last is written.
            found |= {COPIES, f"{names[-1]}/", *(sources & {names[-1]})}
        elif names[0] not in ("export", "local") and not names[0].isupper():
            found |= sources
    return found | named if edits else found


def may_have_written(targets: set[str], path: str, *, is_new: bool, kept_date: bool) -> bool:
    """Matches a file against `write_targets`. `kept_date` says that it came with an older date."""
    *directories, name = path.split("/")
    if not targets.isdisjoint((ANY, name, "*.py")) or (is_new and NEW in targets):
        return True
    into = ("./", *(directory + "/" for directory in directories[-3:] if directory))
    return COPIES in targets and (kept_date or not targets.isdisjoint(into))
