"""Runs `deepspeed` as if on one machine, until it has named every process that it would start.

It has two stages: the runner chooses hosts and devices, and starts the launcher proper on each.
"""

from __future__ import annotations

import logging
import os
import subprocess
import sys
from types import SimpleNamespace
from typing import Any

from .request import LOGS, TranslationRequest

_PLACED = {"CROSS_RANK": "{group_rank}", "CROSS_SIZE": "{group_size}"}
_LAUNCHER = "deepspeed.launcher.launch"
_MEANINGLESS = {
    "enable_each_rank_log": ("None", LOGS),
    "save_pid": (False, "has no effect here: no launcher stays running"),
    "venv_script": (None, "has no effect here: the ranks get the command's own environment"),
    "elastic_training": (False, "has no effect here: the role's sizes apply"),
}


class Translator:
    def __init__(self, request: TranslationRequest) -> None:
        self._request = request
        self._runner = request.load(
            "deepspeed.launcher.runner",
            *("parse_args", "fetch_hostfile", "parse_inclusion_exclusion", "subprocess"),
            *("get_accelerator", "DEEPSPEED_ENVIRONMENT_PATHS", "DEEPSPEED_ENVIRONMENT_NAME"),
        )
        self._launcher = request.load(_LAUNCHER, "main", "subprocess")
        self._args = self._runner.parse_args()
        self._read_hostfile = self._runner.fetch_hostfile
        self._filter = self._runner.parse_inclusion_exclusion
        self._machines = max(self._args.num_nodes, 0)
        self._commands: list[list[str]] = []
        rank = getattr(self._args, "node_rank", -1)
        request.nodes = max(self._machines, 1), rank if rank >= 0 else None, self._args.master_addr

    def run(self) -> None:
        args, runner = self._args, self._runner
        if args.autotuning:
            self._request.decline("--autotuning starts jobs of its own")
        for flag, (unset, why) in _MEANINGLESS.items():
            if getattr(args, flag, unset) != unset:
                self._request.notes.append(f"--{flag} {why}")
                setattr(args, flag, unset)
        if args.master_addr:
            self._request.notes.append(
                "--master_addr has no effect here: Paceline runs the rendezvous itself"
            )
        args.master_addr, args.launcher, args.num_nodes = "127.0.0.1", "pdsh", -1
        args.no_ssh_check, args.no_ssh, args.force_multi = True, False, False
        runner.parse_args = lambda *_: args
        runner.fetch_hostfile = self._hosts
        runner.parse_inclusion_exclusion = self._one_host
        runner.subprocess = SimpleNamespace(**{**vars(subprocess), "Popen": self._second_stage})
        self._launcher.subprocess = SimpleNamespace(**{**vars(subprocess), "Popen": self._rank})
        # It would announce a world and a rendezvous that are not the job's.
        logging.disable(logging.INFO)
        runner.main()

    def _hosts(self, hostfile: str) -> Any:
        if os.path.isfile(hostfile):
            return self._read_hostfile(hostfile)
        # With no hosts at all, it would forget which devices this replica was given.
        devices = self._runner.get_accelerator().device_count()
        return {"localhost": devices} if devices else None

    def _one_host(self, *arguments: Any) -> dict[str, list[int]]:
        """Picks the first host's slots, since every replica does what the first host would."""
        hosts, args = self._filter(*arguments), self._args
        if not hosts:
            sys.exit("deepspeed: --exclude leaves no device to train on")
        slots = list(range(args.num_gpus)) if args.num_gpus > 0 else next(iter(hosts.values()))
        self._machines = self._machines or len(hosts)
        _, rank, address = self._request.nodes
        self._request.nodes = self._machines, rank, address or list(hosts)[-1]
        count = self._request.count(len(slots), self._machines)
        args.num_gpus = -1
        return {"localhost": slots[:count] if count <= len(slots) else list(range(count))}

    def _second_stage(self, command: list[str], env: dict[str, str], **_: Any) -> None:
        sys.argv[:] = command[command.index(_LAUNCHER) :]
        os.environ.clear()
        os.environ.update({**env, **self._exports(env)})
        self._launcher.main()

    def _exports(self, env: dict[str, str]) -> dict[str, str]:
        """Returns the environment variables that deepspeed would have sent to other machines."""
        found = {}
        if self._machines > 1:
            found["PYTHONPATH"] = os.pathsep.join(
                filter(None, [os.getcwd(), env.get("PYTHONPATH")])
            )
        for directory in self._runner.DEEPSPEED_ENVIRONMENT_PATHS:
            path = os.path.join(directory, self._runner.DEEPSPEED_ENVIRONMENT_NAME)
            if os.path.isfile(path):
                self._request.notes.append(f"the ranks get the environment variables in {path}")
                with open(path) as file:
                    pairs = [line.split("=", 1) for line in file if "=" in line.partition("#")[0]]
                found.update({name.strip(): _unquoted(value.strip()) for name, value in pairs})
        return found

    def _rank(self, command: list[str], env: dict[str, str], **_: Any) -> SimpleNamespace:
        self._commands.append(list(command))
        if len(self._commands) == int(env["LOCAL_SIZE"]):
            self._request.start(self._commands, self._args.user_args, env, _PLACED)
        return SimpleNamespace(pid=0)


def _unquoted(value: str) -> str:
    """Removes quotes, as the shell on another machine would have."""
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] in "'\"" else value
