"""Holds a replica's warm parents, which outlive the shell and the call that first needed them."""

import re
from collections.abc import Mapping
from dataclasses import replace

from paceline.protocol.commands.python import PythonCommand, parse_python
from paceline.protocol.messages import Order, PreloadedCommand, Preloads

from ..context import Context
from ..launch.program import Program
from ..masking.mask import is_credential
from ..masking.redaction import masked
from .slot import WarmSlot

# The interpreter and native libraries read these as they are loaded, where no read can be watched.
_READ_AT_START = re.compile(
    r"PYTHON\w*|PATH|HOME|LANG|TZ|VIRTUAL_ENV|CONDA_PREFIX|(?:LD|DYLD|LC|GLIBC|MALLOC|G?OMP|KMP|MKL"
    r"|OPENBLAS|CUDA|CUBLAS|CUDNN|NCCL|HIP|ROCR|GLOO|(?:PY)?TORCH|ATEN|ONEDNN|DNNL|TF|XLA)_\w+"
)
_SCRATCH = "<scratch>"  # in what is shared, as each replica has its own scratch directory
_Key = tuple[PythonCommand, str, frozenset[tuple[str, str]]]


class WarmPool:
    """Holds parents for the current script, one finished script and one interrupted script."""

    def __init__(self, context: Context, *, in_shell: bool = False) -> None:
        self._context, self._in_shell = context, in_shell
        self._slots: dict[_Key, list[WarmSlot]] = {}  # the current script's come last
        self._finished: set[_Key] = set()
        self._command: PreloadedCommand | None = None

    def slots(self, program: Program, order: Order, env: Mapping[str, str]) -> list[WarmSlot]:
        """Returns a slot for each local rank of a Python program. `env` is the first rank's."""
        context, python = self._context, parse_python(program.command)
        assert python
        key = replace(python, arguments=()), program.cwd, frozenset(_read_at_start(env).items())
        slots = self._slots.pop(key, [])
        self._finished.discard(key)
        finished = [each for each in self._slots if each in self._finished]
        for surplus in finished[1:] + [e for e in self._slots if e not in finished][:-1]:
            self._close(surplus)
        self._slots[key] = slots
        while len(slots) > program.processes:
            slots.pop().close()
        shared, volatile = context.preloads()["imports"], order["wiring"]["volatile"]
        for local in range(len(slots), program.processes):
            slot = WarmSlot(
                context.children, context.output, program.cwd, volatile, self._publish_preloads
            )
            slot.plan.steps = [dict(step) for step in shared[local]] if local < len(shared) else []
            slots.append(slot)
        if self._in_shell:
            self._command = self._shareable_command(program, python)
            self._publish_preloads()
        return slots

    def finish(self) -> None:
        """Notes that the current script has succeeded."""
        self._finished.update(list(self._slots)[-1:])

    def close(self) -> None:
        for key in list(self._slots):
            self._close(key)

    def expected(self) -> Program | None:
        """Returns what the shells of other replicas have started, so that we can preload it."""
        setup, shared = self._context.setup, self._context.preloads().get("call")
        if not shared:
            return None
        env = {name: v.replace(_SCRATCH, setup["scratch"]) for name, v in shared["env"].items()}
        env = setup["main"]["env"] | env
        program = Program(shared["command"], env, shared["cwd"], shared["processes"])
        return None if program.start_error() else program

    def _close(self, key: _Key) -> None:
        self._finished.discard(key)
        for slot in self._slots.pop(key):
            slot.close()

    def _shareable_command(
        self, program: Program, python: PythonCommand
    ) -> PreloadedCommand | None:
        setup = self._context.setup
        env = {
            name: value.replace(setup["scratch"], _SCRATCH)
            for name, value in _read_at_start(program.env).items()
            if value != setup["main"]["env"].get(name)
        }
        command = [*python.interpreter, *([] if python.mode == "script" else [python.mode])]
        command.append(python.target)
        texts = [*command, program.cwd, *env.values()]
        if any(masked(text) != text for text in texts) or any(
            map(is_credential, env, env.values())
        ):
            return None  # the command would pass through the controller
        return PreloadedCommand(
            command=command, cwd=program.cwd, env=env, processes=program.processes
        )

    def _publish_preloads(self) -> None:
        slots = next(reversed(self._slots.values()), [])
        imports = [slot.plan.shareable_steps() for slot in slots]
        preloads = Preloads(launcher=self._in_shell, imports=imports)
        if self._command:
            preloads["call"] = self._command
        self._context.client.publish("lessons", preloads)


def _read_at_start(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if _READ_AT_START.fullmatch(name)}
