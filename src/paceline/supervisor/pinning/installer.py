"""Makes the Python processes of a replica run the code that the job was submitted with."""

import contextlib
import os
import shlex
import shutil
from collections.abc import Awaitable, Callable, Mapping, Sequence

from paceline.protocol.commands.python import parse_python
from paceline.protocol.environment import startup_dir
from paceline.protocol.messages import ADDRESS_VARIABLE, Order, rank_socket

from ..context import Context
from ..files.replica_files import exec_next_on_path, write_shell_script
from ..inside.startup.pinned_commands import (
    NEW,
    is_python,
    shell_script,
    statements,
    write_targets,
)
from ..inside.startup.pinned_journal import Journal
from ..inside.startup.pinned_snapshot import (
    CURRENT,
    Damaged,
    Snapshot,
    is_file,
    read,
    replace_symlink,
)
from ..paths import BOOT, STARTUP_FILES, SUPERVISOR_DIR
from .changes import ShellScripts, changed_files, code_dir, used_files


class CodePinning:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._directory = startup_dir(context.setup)
        self._code = code_dir(context.setup)
        self._share: Callable[[Order], Awaitable[None]] | None = None

    async def prepare(self, order: Order) -> None:
        """Must be called before any process starts for this order."""
        with contextlib.suppress(OSError):
            replace_symlink(f"{self._directory}/round", f"{order['round']}-{order.get('turn', 0)}")
        if self._share:
            await self._share(order)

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
            from .shared_code import SharedCode  # a local supervisor starts sooner without it

            self._share = SharedCode(self._context, self._context.client, self._code).on_order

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
