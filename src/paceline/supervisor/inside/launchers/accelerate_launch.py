"""Runs `accelerate launch` as if on one machine, until it would start a process or torchrun."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from typing import Any, Callable, NoReturn

from .request import LOGS, TranslationRequest

_THROUGH_TORCHRUN = ("multi_gpu_launcher", "deepspeed_launcher")
_ELSEWHERE = {
    "tpu_launcher": "on TPUs it starts the ranks itself",
    "tpu_pod_launcher": "on TPUs it starts the ranks itself",
    "sagemaker_launcher": "it trains on SageMaker",
}


class Translator:
    def __init__(self, request: TranslationRequest) -> None:
        self._request = request
        self._launch = request.load(
            "accelerate.commands.launch",
            *("launch_command_parser", "launch_command", "default_config_file"),
            *("simple_launcher", "prepare_simple_launcher_cmd_env", *_THROUGH_TORCHRUN),
        )
        self._args = self._launch.launch_command_parser().parse_args()
        has_default = os.path.isfile(self._launch.default_config_file) and not self._args.cpu
        self._has_total = bool(self._args.num_processes or self._args.config_file or has_default)

    def run(self) -> None:
        launch = self._launch
        launch.simple_launcher = self._simple
        for name in _THROUGH_TORCHRUN:
            setattr(launch, name, functools.partial(self._distributed, getattr(launch, name)))
        for name, why in _ELSEWHERE.items():
            setattr(launch, name, lambda *_, why=why: self._request.decline(why))
        self._request.load("torch.distributed.run", "run").run = self._torchrun
        launch.launch_command(self._args)

    def _simple(self, args: Any) -> NoReturn:
        on_cpu = args.cpu or args.use_cpu or _has_only_cpus()
        # On CPUs it leaves further ranks to mpirun. Otherwise it has settled for one device.
        count = self._make_local(args, several=on_cpu or bool(args.mpirun_hostfile))
        if args.mpirun_hostfile:
            self._request.notes.append("mpirun is not used: Paceline starts the ranks")
            args.mpirun_hostfile = None
        command, env = self._launch.prepare_simple_launcher_cmd_env(args)
        self._start(args, command, count, env, on_cpu)

    def _distributed(self, real: Callable[[Any], None], args: Any) -> None:
        self._make_local(args, several=True)
        real(args)

    def _torchrun(self, theirs: Any) -> NoReturn:
        python = [os.environ.get("PYTHON_EXEC", sys.executable), "-u"]
        command = [] if theirs.no_python else [*python, *(["-m"] if theirs.module else [])]
        command += [theirs.training_script, *theirs.training_script_args]
        on_cpu = not self._args.use_deepspeed and _has_only_cpus()
        self._start(theirs, command, int(theirs.nproc_per_node), dict(os.environ), on_cpu)

    def _make_local(self, args: Any, *, several: bool) -> int:
        request, machines = self._request, max(int(args.num_machines), 1)
        if not several:
            asked = 1
        elif self._has_total:
            asked = int(args.num_processes) // machines
        else:  # its default is this machine's number of devices, in older versions even if 0
            asked = max(int(args.num_processes), 1)
        if asked < 1 and request.processes == 1:
            sys.exit(
                f"{request.launcher}: num_processes is {args.num_processes}, which is fewer than "
                f"num_machines, {machines}; it counts the processes of all machines"
            )
        args.num_processes = request.count(asked, machines)
        rank = None if args.machine_rank is None else int(args.machine_rank)
        request.nodes = machines, rank, str(args.main_process_ip or "")
        request.max_restarts = int(args.max_restarts) or None  # 0 is also its default
        if args.main_process_ip or args.main_process_port:
            request.notes.append(
                "main_process_ip and main_process_port have no effect here: "
                "Paceline runs the rendezvous itself"
            )
        if getattr(args, "log_dir", None) or getattr(args, "tee", "0") != "0":
            request.notes.append(f"--log_dir or --tee {LOGS}")
        args.num_machines, args.machine_rank = 1, 0
        args.main_process_ip, args.main_process_port = None, 0
        return int(args.num_processes)

    def _start(
        self, args: Any, command: list[str], count: int, env: dict[str, str], on_cpu: bool
    ) -> NoReturn:
        if on_cpu:
            # Or each rank would train by itself, and believe that it is the only one.
            env["ACCELERATE_USE_CPU"] = "True"
        self._request.start([command] * count, args.training_script_args, env)


def _has_only_cpus() -> bool:
    state = sys.modules["accelerate"].PartialState
    # Not initialised, as that checks variables which only the ranks will have.
    device = state.__new__(state).default_device
    return device.type == "cpu" and not importlib.util.find_spec("torch_xla")
