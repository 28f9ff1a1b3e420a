"""Makes the Python processes of a replica run the code that the job was submitted with."""

import contextlib
import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence

from paceline.protocol.commands.python import parse_python
from paceline.protocol.commands.torchrun import shell_line
from paceline.protocol.environment import startup_dir
from paceline.protocol.messages import ADDRESS_VARIABLE, Order, Setup, rank_socket

from ..context import Context
from ..files.replica_files import exec_next_on_path, write_shell_script
from ..inside.startup.pinned_commands import (
    NEW,
    is_python,
    scripts_of,
    shell_script,
    statements,
    without_comments,
    write_targets,
)
from ..inside.startup.pinned_journal import Journal
from ..inside.startup.pinned_snapshot import (
    CURRENT,
    Damaged,
    Snapshot,
    is_file,
    read,
    read_object,
    write,
)
from ..paths import BOOT, STARTUP_FILES, SUPERVISOR_DIR
from .search_paths import changed_files, used_files
from .shared_code import SharedCode
from .snapshot import replace_symlink

_SHELLS = ("sh", "bash", "dash", "ash")
# In the script that the shell was started with, these equal $0. `eval` would leave them empty.
_OWN_NAME = re.compile(r"(?<=\$\{)BASH_SOURCE(?:\[0\]|(?![\w\[]))|(?<=\$)BASH_SOURCE\b")


class CodePinning:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._directory = startup_dir(context.setup)
        self._code = code_dir(context.setup)
        self._shared: SharedCode | None = None

    async def prepare(self, order: Order) -> None:
        """Must be called before any process starts for this order."""
        with contextlib.suppress(OSError):
            replace_symlink(f"{self._directory}/round", f"{order['round']}-{order.get('turn', 0)}")
        if self._shared:
            await self._shared.on_order(order)

    def install(self) -> None:
        """Copies the startup files, so that the job keeps them after an upgrade. Raises OSError."""
        setup = self._context.setup
        shutil.rmtree(self._directory, ignore_errors=True)
        os.makedirs(self._directory)
        for name in os.listdir(STARTUP_FILES):
            if name.endswith(".py") and name != "__init__.py":
                shutil.copy2(os.path.join(STARTUP_FILES, name), self._directory)
        with contextlib.suppress(OSError):  # which only saves each replica the compiling
            os.mkdir(cache := f"{self._directory}/__pycache__")
            for name in os.listdir(f"{STARTUP_FILES}/__pycache__"):
                if name.startswith("pinned_"):
                    shutil.copy(f"{STARTUP_FILES}/__pycache__/{name}", cache)
        os.symlink(self._code, f"{self._directory}/code")
        os.symlink(rank_socket(setup["launcher_socket"]), f"{self._directory}/desk")
        for helper in setup["helpers"]:
            theirs = helper["env"].get("PYTHONPATH")
            helper["env"]["PYTHONPATH"] = ":".join(filter(None, [self._directory, theirs]))
        self._install_python_shim()
        self._context.children.before_spawn = self._before_spawn
        if "code" not in setup and ADDRESS_VARIABLE in os.environ:
            self._shared = SharedCode(self._context, self._context.client, self._code)

    def _install_python_shim(self) -> None:
        """Wraps `python`, because a shell that sets PYTHONPATH would drop our directory from it."""
        main = self._context.setup["main"]
        lines = statements(ShellScripts(self._context.setup, main["command"], main["cwd"]).text)
        if parse_python(main["command"] or [""]) or not any("PYTHONPATH" in s for s in lines):
            return
        names = {word for line in lines for word in line if is_python(word) and "/" not in word}
        programs = f"{self._directory}/bin"
        ours = shlex.quote(self._directory)
        setting = f"PYTHONPATH={ours}${{PYTHONPATH:+:${{PYTHONPATH#{ours}:}}}}"
        for name in names:
            write_shell_script(f"{programs}/{name}", exec_next_on_path(setting))
            # Activating an environment puts the real program first on PATH; a function still wins.
            if name.isidentifier():
                main["env"][f"BASH_FUNC_{name}%%"] = f'() {{ {setting} command {name} "$@"; }}'
        main["env"]["PATH"] = os.pathsep.join([programs, *os.get_exec_path(main["env"])])

    def _before_spawn(
        self, command: Sequence[str], env: Mapping[str, str], cwd: str
    ) -> Sequence[str]:
        current = f"{self._code}/{CURRENT}"
        interpreter = self._context.interpreter
        is_ours = BOOT in command or list(command[: len(interpreter)]) == interpreter
        if is_ours or not os.path.exists(current):
            return command
        python = parse_python(command)
        scripts = None if python else ShellScripts(self._context.setup, command, cwd)
        text, submitted = (
            (scripts.text, scripts.command()) if scripts else (" ".join(command), command)
        )
        for path in scripts.changed if scripts else ():
            self._context.output.note_once(
                f"{path} has changed on disk; the job runs the script that it was submitted with. "
                "Run `paceline restart` to use the new script"
            )
        if why := _why_unpinned([list(command)] if python else statements(text)):
            self._refuse_if_changed(command[0], text, why)

        if not python:
            is_unseen = why or self._directory not in env.get("PYTHONPATH", "")
            with contextlib.suppress(OSError):
                targets = [*write_targets(text), *[NEW] * bool(is_unseen)]
                Journal(current).add("began", self._directory, *targets)
        return submitted

    def _refuse_if_changed(self, program: str, text: str, why: str) -> None:
        current = f"{self._code}/{CURRENT}"
        try:
            used = used_files(Snapshot(current), text)
        except Damaged as damage:
            raise OSError(0, str(damage), program) from None
        journal = Journal(current)
        for path in changed_files(used):
            if path.endswith(".sh") or shell_script(path):
                continue  # `ShellScripts` has checked it
            if not journal.has_written(path) and not journal.explains(path, is_new=False):
                problem = (
                    f"{path} has changed since the job was submitted, and Paceline cannot give "
                    f"the earlier code to {why}. Undo the change, or run `paceline restart` to "
                    "use the new code"
                )
                raise OSError(0, problem, program)


def running_version(pid: int, path: str) -> str:
    """Returns the path of the version of a file that a process of the job is running."""
    with contextlib.suppress(OSError, Damaged):
        variables = os.fsdecode(read(f"/proc/{pid}/environ")).split("\0")
        paths = (each[len("PYTHONPATH=") :] for each in variables if each.startswith("PYTHONPATH="))
        current = f"{next(paths, '').partition(':')[0]}/code/{CURRENT}"
        snapshot = Snapshot(current)
        real, entry = snapshot.find(path)
        if not Journal(current).has_written(real):
            if os.path.exists(own := snapshot.own_copy(real)):
                return own
            return f"{snapshot.objects}/{entry}" if is_file(entry) else path
    return path


def _why_unpinned(lines: list[list[str]]) -> str:
    """Describes a Python in these statements that does not load our `sitecustomize`, if any."""
    words = [word for line in lines for word in line]
    # `PYTHONPATH=a:$PYTHONPATH` names it twice.
    resets_path = any(
        sum("PYTHONPATH" in word for word in line) == 1 and "PYTHONPATH" in line[:-1]
        for line in lines
    )
    activates = any(word.endswith("activate") for word in words)
    has_functions = any(word.endswith("bash") for word in words) and "exec" not in words
    for line in lines:
        for at in (at for at, word in enumerate(line) if is_python(word)):
            python = parse_python(line[at:])
            if python and python.target.startswith(SUPERVISOR_DIR):
                continue  # our shim for a launcher
            given = python.interpreter[1:] if python else ()
            flags = [flag for flag in given if flag[1:2] not in "WX"]
            if flag := next((f for f in flags if f[0] == "-" and set(f) & set("IES")), ""):
                return f"`{line[at]} {flag}`"
            if outer := {"sudo", "docker", "podman"} & set(line[:at]):
                return f"a Python behind `{min(outer)}`"
            if "env" in line[:at] and "-i" in line[:at]:
                return "a Python behind `env -i`"
            if resets_path and ("/" in line[at] or (activates and not has_functions)):
                return f"`{line[at]}` in a command that replaces PYTHONPATH"
    return ""


def code_dir(setup: Setup) -> str:
    return setup.get("code") or f"{setup['scratch']}/code"


class ShellScripts:
    """The scripts that a command names, even indirectly, as they were submitted."""

    def __init__(self, setup: Setup, command: Sequence[str], cwd: str) -> None:
        """Raises OSError if the job's copy is damaged."""
        self._command, self._cwd = list(command), cwd
        self._current, self._scratch = f"{code_dir(setup)}/{CURRENT}", setup["scratch"]
        self.changed: dict[str, str] = {}  # the submitted text, by the real path
        try:
            self._snapshot = Snapshot(self._current) if os.path.exists(self._current) else None
            texts = scripts_of(self._command, cwd, self._read).values()
        except Damaged as damage:
            raise OSError(0, str(damage), command[0]) from None
        self.text = "\n".join([" ".join(command), *map(without_comments, texts)])
        written = write_targets(self.text) if self.changed else set()
        for path in [path for path in self.changed if os.path.basename(path) in written]:
            del self.changed[path]  # the command makes it anew, as another job of a sweep has

    def start_error(self) -> str:
        """Says why the command cannot run as it was submitted, or returns an empty string."""
        own = self._own_script()
        for path in self.changed:
            if not own or path != own[0]:
                return (
                    f"{path} has changed since the job was submitted, and Paceline cannot give "
                    "the earlier script to the shell. Undo the change, or run "
                    "`paceline restart` to use the new script"
                )
        return ""

    def command(self) -> list[str]:
        """Returns a command that runs the submitted script under its own name. Raises OSError."""
        if why := self.start_error():
            raise OSError(0, why, self._command[0])
        if not (own := self._own_script()):
            return self._command
        path, shell, arguments = own
        # Not on the command line, where other users could read what the script holds.
        copy = f"{self._scratch}/submitted{path}.copy"
        write(copy, os.fsencode(_OWN_NAME.sub("0", self.changed[path])))
        return [*shell, "-c", f'eval "$(cat {shlex.quote(copy)})"', *arguments]

    def _own_script(self) -> tuple[str, list[str], list[str]] | None:
        """If the command is a changed script, returns its path, its shell, and $0 onwards."""
        command = self._command
        if not self._snapshot or not self.changed or shell_line(command) is not None:
            return None
        for at, word in enumerate(command):
            path = self._snapshot.find(os.path.join(self._cwd, word))[0]
            if text := self.changed.get(path):
                first = text.partition("\n")[0]
                shell = command[:at] or (first[2:].split() if first.startswith("#!") else [])
                names = [each.rpartition("/")[2] for each in shell if not each.endswith("/env")]
                is_plain = names and names[0] in _SHELLS and not {"-", "--"} & set(shell)
                is_first = not any(shell_script(os.path.join(self._cwd, w)) for w in command[1:at])
                if is_plain and is_first and "BASH_SOURCE" not in _OWN_NAME.sub("0", text):
                    return path, shell, command[at:]
        return None

    def _read(self, path: str) -> str:
        on_disk = shell_script(path)
        if not self._snapshot or path.endswith(".py"):
            return on_disk
        real, entry = "", ""
        with contextlib.suppress(ValueError):  # a word that cannot be a path
            real, entry = self._snapshot.find(path)
        if not is_file(entry):
            return on_disk
        kept = shell_script(path, read_object(self._snapshot.objects, entry))
        journal = Journal(self._current)
        if kept in ("", on_disk) or journal.has_written(real):
            return on_disk
        if journal.explains(real, is_new=False):
            return on_disk
        self.changed[real] = kept
        return kept
