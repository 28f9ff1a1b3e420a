"""Determines what each rank runs, given a command that may be a call of a launcher."""

import contextlib
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field

from paceline.protocol.commands.launchers import LauncherCall, parse_launch
from paceline.protocol.commands.multi_node import (
    NodeOptions,
    check_nodes,
    check_started_once,
    node_options,
)
from paceline.protocol.commands.python import parse_python
from paceline.protocol.commands.torchrun import Torchrun, TorchrunError, parse_command
from paceline.protocol.messages import Container, FrameworkEnv, Setup

from ..context import Context

_REFERENCE = re.compile(r"\$?\$\(\w+\)|\$\{local_rank\}")
# With the manifest's own variables, so whatever still names one of these was escaped.
_FILLED_ALREADY = {"PACELINE_JOB", "PACELINE_ROLE", "PACELINE_INDEX"}


@dataclass(frozen=True)
class Program:
    """What the ranks of this replica run, and how many ranks there are."""

    command: list[str]
    env: dict[str, str]
    cwd: str
    processes: int
    torchrun: Torchrun | None = None  # the call that this was read from
    notes: tuple[str, ...] = ()
    launch: LauncherCall | None = None  # which has yet to be translated into its ranks
    by_rank: tuple[list[str], ...] = ()  # where each local rank has a command of its own
    placed: Mapping[str, str] = field(default_factory=dict)  # variables, as templates over `facts`
    max_restarts: int | None = None  # the call's own
    nodes: NodeOptions | None = None  # as a translated launcher has given them

    def command_of(self, local_rank: int, env: dict[str, str], wiring: FrameworkEnv) -> list[str]:
        """Fills in the references that depend on the round, such as `$(RANK)`."""
        wired = {*wiring["variables"], *wiring["defaults"], *wiring["shell_defaults"]}
        names = (wired & env.keys()) - _FILLED_ALREADY
        values = {f"$({name})": env[name] for name in names}
        values |= {f"$$({name})": f"$({name})" for name in names}
        values |= {"${local_rank}": str(local_rank)} if self.torchrun else {}
        command = self.by_rank[local_rank] if self.by_rank else self.command
        return [_REFERENCE.sub(lambda m: values.get(m[0], m[0]), word) for word in command]

    def start_error(self) -> str:
        """Says why the program cannot be started, or returns an empty string."""
        if not os.path.isdir(self.cwd):
            return f"the working directory {self.cwd} does not exist"
        name = self.command[0]
        if _which(name, self.env, self.cwd):
            return ""
        if "/" in name and os.path.exists(os.path.join(self.cwd, name)):
            return f"the command {name} is not executable"
        return f"the command {name} was not found" + ("" if "/" in name else " on PATH")


def resolve(container: Container, setup: Setup) -> Program:
    """Reads a container's command. Raises TorchrunError for a call that torchrun would refuse."""
    command, env, cwd = container["command"], container["env"], container["cwd"]
    call = parse_command(command, env) if setup["takes_over_torchrun"] else None
    if call is None:
        launch = parse_launch(command) if setup["takes_over_torchrun"] else None
        return Program(command, env, cwd, setup["processes"], launch=launch)
    python = env.get("PYTHON_EXEC") or (call.python or [python_of(command[0], env, cwd)])[0]
    gpus = len(list(filter(None, env.get("CUDA_VISIBLE_DEVICES", "").split(","))))
    cpus = len(setup["inherited"].get("cpus", ())) or os.cpu_count() or 1
    processes = call.processes(gpus, cpus) or setup["processes"]
    # In a manifest's own command, a reference stands there until the round is known.
    limit = None if "$(" in call.flags.get("max-restarts", "") else call.max_restarts()
    notes = tuple(call.notes())
    return Program(call.program(python), env, cwd, processes, call, notes, max_restarts=limit)


def _which(name: str, env: dict[str, str], cwd: str) -> str | None:
    if "/" in name:
        return shutil.which(os.path.join(cwd, name))
    directories = (os.path.join(cwd, directory) for directory in os.get_exec_path(env))
    return shutil.which(name, path=os.pathsep.join(directories))


def python_of(launcher: str, env: dict[str, str], cwd: str) -> str:
    """Finds the interpreter that the real launcher runs in."""
    if real := _which(launcher, env, cwd):
        with contextlib.suppress(OSError, IndexError), open(real, errors="replace") as script:
            named = script.readline(4096).removeprefix("#!").split()[0]
            if parse_python([named, "script"]):
                return named
        if beside := shutil.which("python", path=os.path.dirname(real)):
            return beside
    return "python3" if not _which("python", env, cwd) and _which("python3", env, cwd) else "python"


def multi_node_error(context: Context, program: Program, env: Mapping[str, str]) -> str:
    """Says why a local job refuses a call for several machines. `env` is the user's own part."""
    order = context.order()
    job = order["wiring"].get("one_machine")
    nodes = node_options(program.torchrun, env) if program.torchrun else program.nodes
    if not job or not nodes:
        return ""
    # Every round has a first replica, and that replica's refusal ends the round for all.
    index = int(order["wiring"]["variables"]["PACELINE_INDEX"])
    own_ranks = (0, index) if order["place"]["group_rank"] == 0 else None
    try:
        check_started_once(env)
        check_nodes(nodes, job, own_ranks)
    except TorchrunError as error:
        return str(error)
    return ""
