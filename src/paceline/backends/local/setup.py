"""Assembles all that a local supervisor needs to know for the life of its replica."""

import os
from typing import cast

from paceline.api.manifest import Job
from paceline.api.submission import Submission
from paceline.backends.local.check import runnable
from paceline.backends.local.runtime import LocalReplicas, Record
from paceline.backends.local.template import render, root_in
from paceline.frameworks import conduct_of, framework_of
from paceline.supervisor.environment import library_folder
from paceline.supervisor.protocol import MARK_VARIABLE, MEMORY_VARIABLE, Inherited, Setup


def local_setup(
    job: Job,
    submission: Submission,
    record: Record,
    replicas: LocalReplicas,
    *,
    log_folder: str,
    code_folder: str,
    assigns_gpus: bool,
) -> Setup:
    scratch = replicas.scratch(record.uid, record.slot)
    rendering = render(job, record.role, record.index, submission, scratch)
    ours = {MARK_VARIABLE: record.mark, MEMORY_VARIABLE: replicas.memory(record.uid)}
    if assigns_gpus:
        ours["CUDA_VISIBLE_DEVICES"] = ",".join(record.devices)
    for container in (rendering.main, *rendering.helpers):
        moved = {"PWD": container["cwd"]} if container["cwd"] != submission.cwd else {}
        container["env"] = submission.env | moved | container["env"] | ours
    setup = Setup(
        main=rendering.main,
        helpers=rendering.helpers,
        processes=job.spec.roles[record.role].processes,
        warm=job.spec.warm_start,
        takes_over_torchrun=framework_of(job, record.role).takes_over_torchrun,
        inherited=cast(Inherited, submission.inherited),
        files=rendering.files,
        folders=rendering.folders,
        scratch=scratch,
        log_prefix=os.path.join(log_folder, f"{record.name}.{record.incarnation}"),
        launcher_socket=replicas.launcher_socket(record),
        result_file=replicas.result_file(record),
        duty=conduct_of(job, record.role).duty,
        root=root_in(scratch),
        code=code_folder,
    )
    if framework_of(job, record.role).port:
        setup["own_port"] = 0
    paths = (
        render(job, role, 0, submission, scratch).main["env"] for role in runnable(job).spec.roles
    )
    if setup["duty"] == "launcher" and not any("PYTHONPATH" in e for e in (submission.env, *paths)):
        # Its Python needs our folders too. It may copy them over its hosts', which loses nothing.
        rendering.main["env"].setdefault("PYTHONPATH", library_folder(setup))
    secrets = (data for name, data in submission.data.items() if name.startswith("Secret/"))
    setup["secrets"] = {"values": [value for data in secrets for value in data.values()]}
    if setup["duty"] == "host":
        # Imported late, since it is slow to import and most jobs have no hosts.
        from paceline.backends.certificates import relay_certificate

        setup["certificate"] = relay_certificate()
    return setup
