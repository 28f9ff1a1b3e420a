"""The `Target` for a Kubernetes cluster."""

import contextlib
import os
import posixpath
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from paceline.api.manifest import Job
from paceline.api.model import GPU
from paceline.api.overlay import Pod, pod_of
from paceline.api.pod import POD_VOLUMES
from paceline.client import script
from paceline.client.base import Client
from paceline.client.kubernetes.archive import pack
from paceline.client.targets import Warn, check_workdir
from paceline.errors import FieldError, InputError
from paceline.json_types import Json
from paceline.protocol.commands.multi_node import NodeOptions, node_options
from paceline.protocol.commands.torchrun import Torchrun

if TYPE_CHECKING:
    from paceline.formats.bundle import Bundle


class ClusterTarget:
    def __init__(self, context: str, namespace: str | None) -> None:
        self.context, self.namespace = context, namespace

    def connect(self, warn: Warn) -> Client:
        from paceline.client.kubernetes.client import ClusterClient  # slow to import

        return ClusterClient(self.context, self.namespace, warn)

    def may_have_jobs(self) -> bool:
        return True

    def submission(
        self, workdir: str | None, mounts: Sequence[str], ignore_resources: bool
    ) -> Json:
        """Returns the first field of a `submit.Submission`."""
        check_workdir(workdir)
        for given, flag, instead in [
            (mounts, "--mount", "give the role's template a volume"),
            (ignore_resources, "--ignore-resources", "ask for less in the manifest"),
        ]:
            if given:
                raise InputError(f"{flag} is for jobs on this machine; on a cluster, {instead}")
        return {"archive": pack(workdir) if workdir else None}

    def with_other_objects(self, submission: Json, bundle: "Bundle") -> Json:
        from paceline.client.manifests.submit import located, namespace_of  # slow to import

        objects = []
        for document in bundle.sources:
            metadata = document.value["metadata"]
            with located([document]):
                namespace = namespace_of(metadata.get("namespace"), self.namespace)
            objects.append(document.value | {"metadata": metadata | {"namespace": namespace}})
        return submission | {"objects": objects, "documents": [d.value for d in bundle.documents]}

    def validate(self, job: Job, submission: Json) -> list[FieldError]:
        return check_for_cluster(job, has_workdir=bool(submission.get("archive")))

    def script_role(
        self, call: Torchrun, image: str | None, workdir: str | None, submission: Json, warn: Warn
    ) -> Json:
        # This one command makes all the nodes, so only a command for a further node is wrong here.
        script.check_call(call, NodeOptions(rank=node_options(call, os.environ).rank))
        if not image:
            raise InputError("a job on a cluster needs an image; pass --image")
        if (count := call.flags.get("nproc-per-node")) in ("auto", "cpu", "gpu"):
            raise InputError(
                f"--nproc-per-node {count} depends on a node that is not chosen yet; give a "
                "number, and for GPUs use -f with a manifest whose role has "
                f"resources: {{{GPU}: N}}"
            )
        target, *arguments = call.target
        is_file = "module" not in call.flags and ("no-python" not in call.flags or "/" in target)
        if is_file and workdir:
            sent = submission["archive"].files
            inner = os.path.relpath(os.path.join(workdir, target), workdir)
            if inner in sent and os.path.isabs(target):
                call = replace(call, target=(f"./{inner}", *arguments))
            elif inner not in sent and not os.path.isabs(target):  # an absolute path is the image's
                script.check_present(call, workdir)
                if not any(name.startswith(f"{inner}/") for name in sent):
                    raise InputError(
                        f"{target} is hidden or outside --workdir {workdir}, so it is not sent"
                    )
        elif is_file and not os.path.isabs(target) and os.path.exists(target):
            warn(f"{target} is taken from the image; to send the local file, add --workdir .")
        return script.role_of(call, call.processes(0, 0), "python") | {"image": image}

    def attach_terminal(
        self, submission: Json, size: list[int] | None
    ) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def check_for_cluster(job: Job, *, has_workdir: bool = False) -> list[FieldError]:
    """Checks that every role has an image, and returns warnings. Raises FieldError."""
    warnings = []
    for name, role in job.spec.roles.items():
        pod, at = pod_of(job, name), ("spec", "roles", name)
        if not (role.image or pod.main.image):
            raise FieldError(
                at, "has no image, which a cluster needs; add `image`, or pass --image"
            )
        if pod.guessed:
            problem = "is taken as the main container; `mainContainer` can name another"
            warnings.append(FieldError((*at, "template"), f"{pod.main.name} {problem}"))
        kept = None if role.helper else job.spec.keep_state
        if kept and not _may_outlive(pod, kept, has_workdir):
            raise FieldError(
                ("spec", "keepState"),
                f"{kept} would be lost with a pod of the role {name}; mount a "
                "volume that all pods share in the role's template, and give a path on that volume",
            )
    return warnings


def _may_outlive(pod: Pod, directory: str, has_workdir: bool) -> bool:
    """Returns False if the directory is certainly deleted with the pod."""
    volumes = pod.template.spec.volumes
    lasting = {each.name for each in volumes if POD_VOLUMES.isdisjoint(each.dump())}
    mounts = {PurePosixPath(m.mount_path): m.name in lasting for m in pod.main.volume_mounts}
    start = "" if has_workdir else pod.main.working_dir  # the copy is on a volume of the pod
    path = PurePosixPath(posixpath.normpath(posixpath.join(start, directory)))
    if directory.startswith("$(") or not (path.is_absolute() or has_workdir):
        return any(mounts.values())  # only the pod knows where it is
    return next((mounts[each] for each in (path, *path.parents) if each in mounts), False)
