"""Asks the real `accelerate launch` or `deepspeed` which ranks it would start.

They have hundreds of options between them, which differ by version. So the launcher runs once, in
the job's own interpreter, up to where it would start its first rank; see `inside/translate.py`.
"""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from paceline.protocol.commands.multi_node import NodeOptions
from paceline.protocol.environment import environment, rank_facts
from paceline.protocol.messages import Exit

from ..context import Context
from ..output.error_tail import error_tail
from ..paths import TRANSLATE
from ..process.child_channel import ChildChannel
from ..process.group import failed_to_start, refusal, signal_name
from .program import Program, python_of

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_MAX_CONFIG_BYTES = 1 << 20


@dataclass(frozen=True)
class _CachedAnswer:
    """An answer, with all that it depends on. The script's own arguments are not part of that."""

    python: Program
    words: list[str]
    configs: dict[str, bytes]
    answer: dict[str, Any]


class Translator:
    """Translates calls. It caches the last answer, because a launcher starts slowly."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._cached: _CachedAnswer | None = None

    async def translate(
        self, program: Program, redirects: Mapping[str, int] | None = None
    ) -> Program | Exit:
        """Returns the ranks' program, or the Exit of a launcher that ends early (`--help`)."""
        context = self._context
        launch, order, setup = program.launch, context.order(), context.setup
        assert launch
        wiring, planned = order["wiring"], setup["processes"]
        known = rank_facts(order["place"], planned, planned, 0)
        wired = environment(program.env, order, known, setup, python=False)
        of_round = {*wiring["variables"], *wiring["shell_defaults"]}
        # It must not take itself for a rank, and its answer must hold for every round.
        env = {name: value for name, value in wired.items() if name not in of_round}
        command = program.command_of(0, wired, wiring)
        words = command[len(command) - len(launch.arguments) :]
        interpreter = launch.python or [python_of(command[0], program.env, program.cwd)]
        python = Program([*interpreter], env, program.cwd, 1)
        head = command[: len(command) - len(words)]
        answer = self._cached_answer(python, command)
        if answer is None:
            request = {
                "launcher": launch.launcher,
                "arguments": words,
                "as_module": bool(launch.python),
                "processes": planned,
                "replicas": known["group_size"],
            }
            if isinstance(asked := await _run_launcher(context, python, request, redirects), Exit):
                return asked
            answer = asked
            if "declined" not in answer:
                flags = [*head, *words[: len(words) - answer["own_arguments"]]]
                self._cached = _CachedAnswer(python, flags, _configs(python, flags), answer)
        return _program(context, program, answer)

    def _cached_answer(self, python: Program, command: list[str]) -> dict[str, Any] | None:
        known = self._cached
        if not known or (known.python, known.words) != (python, command[: len(known.words)]):
            return None
        if known.configs != _configs(python, known.words):
            return None
        return known.answer | {"own_arguments": len(command) - len(known.words)}


def _configs(python: Program, words: list[str]) -> dict[str, bytes]:
    """Reads the launcher's possible config files, which a shell may rewrite before each call."""
    found = {}
    for name in [*(word.rpartition("=")[2] for word in words[1:-1]), *_default_configs(python.env)]:
        path = os.path.join(python.cwd, name)
        if os.path.isfile(path):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                found[path] = file.read(_MAX_CONFIG_BYTES)
    return found


def _default_configs(env: Mapping[str, str]) -> Iterator[str]:
    home = env.get("HOME", "")
    cache = env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or home + '/.cache'}/huggingface"
    yield from (f"{cache}/accelerate/default_config.{ending}" for ending in ("yaml", "json"))
    exports = env.get("DS_ENV_FILE", ".deepspeed_env")
    yield from (exports, os.path.join(home, exports), "/job/hostfile")


def _program(context: Context, program: Program, answer: dict[str, Any]) -> Program | Exit:
    launch = program.launch
    assert launch
    if why := answer.get("declined"):
        context.output.note_once(
            f"Paceline cannot take over from {launch.launcher}: {why}. It runs unchanged, once "
            "in each replica, and resizing is off: keep the role's size fixed"
        )
        return Program(program.command, program.env, program.cwd, 1)
    for note in answer["notes"]:
        context.output.note_once(f"{launch.launcher}: {note}")
    env = dict(answer["env"])
    if _VISIBLE in program.env:
        try:
            env[_VISIBLE] = map_devices(program.env[_VISIBLE], env.get(_VISIBLE))
        except ValueError as error:
            return refusal(launch.launcher, error)
    # The script's arguments go on as written, because `$(RANK)` is filled in anew for each rank.
    own = program.command[len(program.command) - answer["own_arguments"] :]
    commands = tuple([*command, *own] for command in answer["commands"])
    count, rank, address = answer["nodes"]
    if any("$(WORLD_SIZE)" in word for word in launch.flags()):
        count = 1  # written for an operator under which that is the number of replicas
    return Program(
        commands[0],
        env,
        program.cwd,
        len(commands),
        by_rank=commands,
        placed=answer["placed"],
        max_restarts=answer["max_restarts"],
        nodes=NodeOptions(count, count, rank, address),
    )


def map_devices(granted: str, chosen: str | None) -> str:
    """Maps a launcher's GPU numbers, which start at 0, to the GPUs of this replica."""
    if not granted or chosen is None or chosen == granted:
        return granted
    own, wanted = granted.replace(" ", "").split(","), chosen.replace(" ", "").split(",")
    if all(word.isdecimal() and int(word) < len(own) for word in wanted):
        return ",".join(own[int(word)] for word in wanted)
    if set(wanted) <= set(own):
        return ",".join(wanted)
    raise ValueError(
        f"the command asks for the GPUs {chosen}, but this replica has {len(own)} "
        f"({_VISIBLE}={granted}); ask for fewer GPUs, or give the role more GPUs"
    )


async def _run_launcher(
    context: Context, python: Program, request: dict[str, Any], redirects: Mapping[str, int] | None
) -> dict[str, Any] | Exit:
    output, what = context.output, request["launcher"]
    channel, theirs = ChildChannel.pair()
    try:
        with theirs, output.open(output.sink("@launcher")) as (streams, out, err):
            command = [*python.command, TRANSLATE, str(theirs.fileno())]
            streams = streams._replace(**redirects or {})
            child = context.children.spawn(
                command, python.env, python.cwd, streams, [theirs.fileno()]
            )
    except OSError as error:
        channel.close()
        return failed_to_start(error, None, what)
    try:
        channel.send(request)
        return await channel.receive()
    except ConnectionError:
        status = await child.ended
    finally:
        child.kill_group()
        channel.close()
        out.drain()
        err.drain()
    if status < 0:
        return Exit(None, 128 - status, time.time(), signal_name(-status), what=what)
    return Exit(None, status, time.time(), what=what, tail=error_tail([err]))
