"""Elastic Horovod: `horovodrun` reads a live list of the workers, which come and go.

It starts no rank until it sees -np slots, whatever --min-np is, and two hosts unless it is told
which interface to use. So its call is adjusted to the workers that a round begins with.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from paceline.api.manifest import Job
from paceline.api.overlay import pod_of
from paceline.api.plan import RolePolicy
from paceline.errors import FieldError
from paceline.frameworks import launching
from paceline.frameworks.contract import ReplicaContext, host_name
from paceline.frameworks.launching import DIRECTORY, LAUNCHER_PATH, REMOTE_SHELL, lines
from paceline.protocol.messages import CommandEdit, FrameworkEnv, IdleLauncher

_GAP = r"(?:[\0\s]|\\\n)+"  # between the words of a command, or of a shell line in it
_LETTER = r"[^\0\s\\;&|]"
_CALL = re.compile(rf"\bhorovodrun((?:{_GAP}-{_LETTER}+(?:{_GAP}(?!-){_LETTER}+)?)*)({_GAP}\"?\$)?")
_RANKS, _LEAST = "-np|--num-proc", "--min-np|--min-num-proc"
# Looser than `_CALL`, since paths and variables will have been filled in.
_AT_RANKS = rf"(\bhorovodrun\b[^;&|]*?)({_GAP})((?:{_RANKS})(?:=|{_GAP}))([0-9]*)"
_EDL_DIRECTORY = "/etc/edl"
_HOSTS = f"{_EDL_DIRECTORY}/hostfile"


@dataclass(frozen=True)
class _Call:
    """A call of horovodrun. A value may be a shell's expression, or "" for an absent flag."""

    ranks: str
    least: str
    names_interface: bool
    is_whole: bool  # no variable may hold further flags

    @property
    def can_be_lowered(self) -> bool:
        return None not in (_number(self.ranks), _number(self.least))

    @property
    def takes_interface(self) -> bool:
        return bool(self.ranks) and self.is_whole and not self.names_interface


def _number(text: str) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else None


def _read_call(command: list[str]) -> _Call | None:
    def value(names: str, flags: str) -> str:
        found = re.search(rf"[\0\s](?:{names})(?:=|{_GAP})({_LETTER}+)", flags)
        return found[1] if found else ""

    line = "\0".join(command)
    if "--host-discovery-script" not in line:
        return None
    names_interface = "--network-interface" in line
    calls = [
        _Call(value(_RANKS, flags), value(_LEAST, flags), names_interface, not variable)
        for flags, variable in _CALL.findall(line)
    ]
    return max(calls, key=lambda call: bool(call.ranks), default=None)


def _fit(call: _Call, hosts: int, slots: int, interface: str) -> CommandEdit | None:
    """Returns the edit that the call needs. `slots` is the total; `interface` may be empty."""
    added, ranks, changes = "", r"\g<4>", []
    if call.can_be_lowered and (lower := max(slots, int(call.least))) < int(call.ranks):
        ranks = str(lower)
        changes.append(f"-np {lower}")
    if hosts < 2 and interface and call.takes_interface:
        added = rf"--network-interface={interface}\g<2>"
        changes.append(f"--network-interface {interface}")
    if not changes:
        return None
    note = f"horovodrun gets {' and '.join(changes)}, or it would wait for more workers"
    return CommandEdit(pattern=_AT_RANKS, replacement=rf"\g<1>\g<2>{added}\g<3>{ranks}", note=note)


def build_env(context: ReplicaContext) -> FrameworkEnv:
    env = launching.build_env(context, elastic=True)
    if context.role != "launcher":
        return env
    training = [peer for peer in context.of_role("worker") if peer.training]
    hosts = [(host_name(context.job.name, peer), launching.slots(context.job)) for peer in training]
    env["files"] |= {
        _HOSTS: lines("{}:{}", hosts),
        f"{DIRECTORY}/hostfile": lines("{} slots={}", hosts),
        f"{_EDL_DIRECTORY}/discover_hosts.sh": launching.cat_script(_HOSTS),
        f"{DIRECTORY}/discover_hosts.sh": launching.cat_script(_HOSTS),
    }
    if call := _read_call(pod_of(context.job, "launcher").command):
        own = "" if _uses_host_network(context.job) else context.runtime.interface
        interface = context.runtime.loopback or own
        if edit := _fit(call, len(hosts), sum(n for _, n in hosts), interface):
            env["relay"]["edit"] = edit
    # A call inside a script's file cannot be adjusted, so it may wait for too many workers.
    env["relay"]["idling"] = IdleLauncher(
        program="horovodrun",
        note="horovodrun runs no rank; it waits for -np slots, and for two hosts unless it has "
        "--network-interface",
    )
    # Given just this path, as in a pod, Horovod calls it whatever PATH is.
    env["variables"]["OMPI_MCA_plm_rsh_agent"] = "{root}" + REMOTE_SHELL
    # Both are 30 seconds otherwise, in which a new replica may not have imported its libraries.
    # The other ranks would then time out and abort, and their state would be lost.
    env["defaults"] |= {"HOROVOD_GLOO_TIMEOUT_SECONDS": "120", "HOROVOD_START_TIMEOUT": "120"}
    return env


def apply_defaults(job: Job) -> tuple[Job, list[FieldError]]:
    if "worker" not in job.spec.roles:
        raise FieldError(("spec", "roles"), "horovod needs the role worker; add it")
    if launching.settings(job).launcher_has_slots:
        problem = "elastic Horovod runs ranks only in workers; remove it"
        raise FieldError(("spec", "mpi", "launcherHasSlots"), problem)
    job, warnings = launching.apply_defaults(job)
    command = " ".join(pod_of(job, "launcher").command)
    if "horovodrun" in command and "--host-discovery-script" not in command:
        problem = (
            f"horovodrun sees added and removed workers only with --host-discovery-script "
            f"{_EDL_DIRECTORY}/discover_hosts.sh; for a fixed group, use framework: mpi"
        )
        warnings.append(FieldError(LAUNCHER_PATH, problem))
    if call := _read_call(pod_of(job, "launcher").command):
        warnings += [FieldError(LAUNCHER_PATH, each) for each in _stall_warnings(job, call)]
    return job, warnings


def _stall_warnings(job: Job, call: _Call) -> Iterator[str]:
    """Yields a warning for each way in which horovodrun could wait forever for workers."""
    worker = job.spec.roles["worker"]
    fewest = worker.least * launching.slots(job)
    least, ranks = _number(call.least or call.ranks), _number(call.ranks)
    may_ask_too_much = worker.least < worker.most if ranks is None else ranks > fewest
    if least and least > fewest:
        given = f"--min-np {least}" if call.least else f"-np {least} and no --min-np"
        yield (
            f"with {given}, training stops at the role worker's minimum of {fewest} slots; "
            "raise minReplicas"
        )
    elif call.ranks and not call.can_be_lowered and may_ask_too_much:
        yield (
            "horovodrun waits for -np slots at every start, and -np is lowered only if it and "
            f"--min-np are plain numbers; keep it at or below {fewest}"
        )
    finds_interface = call.names_interface or (call.takes_interface and not _uses_host_network(job))
    if call.ranks and worker.least < 2 and not finds_interface:
        yield "horovodrun cannot start with a single worker without --network-interface; add it"


def _uses_host_network(job: Job) -> bool:
    """Whether a pod uses its node's network, whose interface may have any name."""
    specs = (role.template.get("spec") or {} for role in job.spec.roles.values())
    return any(spec.get("hostNetwork") for spec in specs)


def role_policy(job: Job, role: str) -> RolePolicy:
    if role == "launcher":
        return RolePolicy(duty="launcher")
    return RolePolicy(
        restarts_alone=True,
        dynamic=True,
        optional=True,
        must_succeed="none",
        is_server=True,
        duty="host",
    )


FRAMEWORK = launching.framework(
    build_env=build_env,
    apply_defaults=apply_defaults,
    role_policy=role_policy,
    directories=lambda job, role: (DIRECTORY, _EDL_DIRECTORY) if role == "launcher" else (),
)
