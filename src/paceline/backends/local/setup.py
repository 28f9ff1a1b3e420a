"""Builds the setup of a local supervisor: all that stays the same for the life of its replica."""

import os
from collections.abc import Mapping
from typing import NamedTuple, cast

from paceline.api.manifest import Job
from paceline.api.status import Slot
from paceline.api.submission import Submission
from paceline.backends.local.check import runnable
from paceline.backends.local.template import render, root_in
from paceline.frameworks import framework_of, role_policy_of
from paceline.home import Home
from paceline.protocol.environment import library_dir
from paceline.protocol.messages import KEEP_STATE_VARIABLE, MEMORY_VARIABLE, Inherited, Setup

_SHARED_MEMORY = "/dev/shm"


def memory_directory(home: Home, uid: str) -> str:
    """Returns where a job's ranks keep snapshots. The ranks create it, and it outlives them."""
    if os.access(_SHARED_MEMORY, os.W_OK):
        return os.path.join(_SHARED_MEMORY, f"paceline-{os.geteuid()}-{uid}")
    return os.path.join(home.job_folder(uid), "memory")


class ReplicaPaths(NamedTuple):
    scratch: str
    result_file: str
    launcher_socket: str
    log_prefix: str
    memory: str
    code: str


def local_setup(
    job: Job, slot: Slot, submission: Submission, paths: ReplicaPaths, env: Mapping[str, str]
) -> Setup:
    """Returns a replica's setup. `env` overrides the environment variables of each container."""
    role, scratch = slot[0], paths.scratch
    rendering = render(job, *slot, submission, scratch)
    ours = {**env, MEMORY_VARIABLE: paths.memory}
    # A job that another job submits does not share that job's saved state.
    inherited = {k: v for k, v in submission.env.items() if k != KEEP_STATE_VARIABLE}
    for container in (rendering.main, *rendering.helpers):
        moved = {"PWD": container["cwd"]} if container["cwd"] != submission.cwd else {}
        container["env"] = inherited | moved | container["env"] | ours
    setup = Setup(
        main=rendering.main,
        helpers=rendering.helpers,
        processes=job.spec.roles[role].processes,
        warm=job.spec.warm_start,
        takes_over_torchrun=framework_of(job, role).takes_over_torchrun,
        inherited=cast(Inherited, submission.inherited),
        files=rendering.files,
        folders=rendering.folders,
        scratch=scratch,
        log_prefix=paths.log_prefix,
        launcher_socket=paths.launcher_socket,
        result_file=paths.result_file,
        duty=role_policy_of(job, role).duty,
        root=root_in(scratch),
        code=paths.code,
    )
    if framework_of(job, role).port:
        setup["own_port"] = 0
    envs = (
        render(job, each, 0, submission, scratch).main["env"] for each in runnable(job).spec.roles
    )
    if setup["duty"] == "launcher" and not any("PYTHONPATH" in e for e in (submission.env, *envs)):
        # The launcher's Python needs these directories too. It may copy the value to its hosts.
        rendering.main["env"].setdefault("PYTHONPATH", library_dir(setup))
    secrets = (data for name, data in submission.data.items() if name.startswith("Secret/"))
    setup["secrets"] = {"values": [value for data in secrets for value in data.values()]}
    if setup["duty"] == "host":
        # Imported late, since it is slow to import and most jobs have no hosts.
        from paceline.backends.certificates import relay_certificate

        setup["certificate"] = relay_certificate()
    return setup
