"""`paceline.Client`. `docs/reference/python.md` describes it, and it is public.

It needs neither pydantic nor YAML nor asyncio until a manifest is read or a cluster is named.
"""

import builtins
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from paceline.api.commands import Command, Restart, Resume, Scale, Suspend
from paceline.client import base, following
from paceline.client.python_wording import reworded, rewording
from paceline.client.results import Explanation, Job, LogLine, Phase, explanation_of, job_of
from paceline.client.selectors import parse_selector
from paceline.client.targets import target_of
from paceline.client.watcher import Change, changes_in, changes_of
from paceline.errors import InputError, PacelineError

if TYPE_CHECKING:
    from paceline.api.builder import JobBuilder

Manifest: TypeAlias = "JobBuilder | Mapping[str, Any] | str | os.PathLike[str]"


class Client:
    """The jobs of this machine or, given a kubeconfig `context`, of a cluster.

    Without a context it takes `PACELINE_CONTEXT`, as the commands do; "" always means this machine.
    Any thread may call it. Where a method takes a job, that is a name or a `Job`.
    """

    def __init__(
        self,
        *,
        context: str | None = None,
        namespace: str | None = None,
        on_warning: Callable[[str], None] | None = None,
    ) -> None:
        context = os.environ.get("PACELINE_CONTEXT", "") if context is None else context
        self._target = target_of(context, namespace)
        self._warn = on_warning or _log_warning
        self._closed = False
        self._backend = self._target.connect(self._warn)

    @property
    def context(self) -> str | None:
        """None for this machine."""
        return self._target.context or None

    @property
    def namespace(self) -> str:
        """Where names are looked up, and where a job goes that names no namespace."""
        return self._backend.namespace

    @rewording()
    def submit(
        self,
        manifest: "Manifest | Sequence[Manifest]",
        *,
        name: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        replace: bool = False,
        command: Sequence[str] | None = None,
        image: str | None = None,
        workdir: str | os.PathLike[str] | None = None,
        mounts: Mapping[str, str | os.PathLike[str]] | None = None,
        placeholders: Mapping[str, str] | None = None,
        ignore_resources: bool = False,
    ) -> Job:
        """Starts the one job of a builder, a dict or a file, or of several, and returns at once.

        A finished job of the same name is replaced, and an unfinished job only with `replace`.
        """
        import shlex

        from paceline.client.manifests.overrides import Override
        from paceline.client.manifests.reading import read_files
        from paceline.client.manifests.submit import Manifests  # slow to import

        def warn(text: str) -> None:
            self._warn(reworded(text))

        backend = self._in(self.namespace)
        is_several = isinstance(manifest, Sequence) and not isinstance(manifest, str | bytes)
        sources: Any = manifest if is_several else [manifest]
        if isinstance(command, str):
            raise InputError(f"command is a list of words; write {command.split()!r}")
        bundle = read_files(
            sources,
            command=shlex.join(command) if command else None,
            image=image,
            placeholders=[f"{key}={text}" for key, text in (placeholders or {}).items()],
            overrides=[Override.of(path, value) for path, value in (overrides or {}).items()],
        )
        submission = self._target.submission(
            None if workdir is None else os.fspath(workdir),
            [f"{inside}={os.fspath(local)}" for inside, local in (mounts or {}).items()],
            ignore_resources,
        )
        files = Manifests(bundle, submission, self._target, warn)
        files.revise(files.only_job("submit", name))
        (item,) = files.submit(backend, "replace" if replace else "run")
        for warning in item["warnings"]:
            warn(warning)
        return job_of(item["job"])

    def get(self, job: str | Job) -> Job:
        """Returns the job as it is now."""
        return job_of(self._find(job)[1])

    def list(self, selector: str = "", *, all_namespaces: bool = False) -> builtins.list[Job]:
        """Returns the jobs whose labels match, as with `-l`; oldest first."""
        selects = parse_selector(selector)
        found = self._in(self.namespace).list_jobs(all_namespaces=all_namespaces)
        return [job_of(each) for each in found if selects(each)]

    def watch(
        self, job: str | Job | None = None, *, selector: str = "", all_namespaces: bool = False
    ) -> Iterator[Job]:
        """Yields the job now and after each change, until it has finished or is deleted.

        Without a job, it yields all jobs whose labels match, new jobs included, and never ends.
        """
        if job is None:
            listings = self._in(self.namespace).listings(all_namespaces=all_namespaces)
            batches = changes_in(listings, parse_selector(selector))
            return (job_of(each, deleted=gone) for batch in batches for each, gone in batch)
        if selector or all_namespaces:
            raise InputError("watch takes either a job, or a selector and all_namespaces")
        return _until_over(changes_of(*self._find(job)))

    def logs(
        self,
        job: str | Job,
        *,
        follow: bool = False,
        role: str | None = None,
        rank: int | None = None,
        round: int | None = None,
    ) -> Iterator[LogLine]:
        """Yields the output of every round so far or, with `follow`, until the job has ended."""
        backend, found = self._find(job)
        output = following.Output(backend, found, follow=follow, role=role, rank=rank, round_=round)
        return output.lines()

    def wait(
        self, job: str | Job, phase: Phase = "Succeeded", *, timeout: float | None = None
    ) -> Job:
        """Waits for a phase. Raises JobFailedError once it is unreachable, or WaitTimeoutError."""
        if phase not in following.PHASES:
            raise InputError(f"{phase!r} is not a phase; use one of {', '.join(following.PHASES)}")
        deadline = following.deadline_after(timeout)
        return job_of(following.wait_for(*self._find(job), phase, deadline))

    def why(self, job: str | Job) -> Explanation:
        """Explains why the job waits, hangs or has failed. Otherwise the cause is "Healthy"."""
        from paceline.client.why import explain

        return explanation_of(explain(*self._find(job)))

    def scale(self, job: str | Job, replicas: int, *, role: str | None = None) -> Job:
        """Requests a size for a role. The default is the only role, or else `worker`."""
        if type(replicas) is not int:
            raise InputError(f"replicas is a whole number, not {replicas!r}")
        return self._send(job, Scale(replicas, role))

    def suspend(self, job: str | Job) -> Job:
        """Stops the job's ranks and frees its resources, until it is resumed."""
        return self._send(job, Suspend())

    def resume(self, job: str | Job) -> Job:
        """Lets a suspended job start again."""
        return self._send(job, Resume())

    def restart(self, job: str | Job) -> Job:
        """Starts a new round, which uses no retry."""
        return self._send(job, Restart())

    def delete(self, job: str | Job, *, force: bool = False) -> None:
        """Removes the job and its logs, and returns when no process is left.

        With `force`, the ranks get no grace period. A `Job` that has gone already is no error.
        """
        backend, found = (
            (self._in(job.namespace), job.raw) if isinstance(job, Job) else self._find(job)
        )
        backend.delete(found, force=force)

    def close(self) -> None:
        """Frees the connections to a cluster. Jobs keep running."""
        if not self._closed:
            self._closed = True
            self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client(context={self._target.context!r}, namespace={self.namespace!r})"

    def _in(self, namespace: str) -> base.Client:
        if self._closed:
            raise PacelineError("this client has been closed; make a new client")
        if namespace == self.namespace:
            return self._backend
        return base.in_namespace(self._backend, namespace)

    def _find(self, job: str | Job) -> tuple[base.Client, base.Job]:
        if isinstance(job, Job):
            backend = self._in(job.namespace)
            return backend, following.same_job(backend, job.raw)
        if not isinstance(job, str):
            raise InputError(f"a job is given by its name or as a Job, not as {job!r}")
        backend = self._in(self.namespace)
        return backend, backend.get(job)

    def _send(self, job: str | Job, command: Command) -> Job:
        backend, found = self._find(job)
        return job_of(backend.send_command(found, command))


def backend_of(client: Client) -> base.Client:
    """Returns the internal client. Commands need it for queues, scale requests and records."""
    return client._backend


def _until_over(changes: Iterator[Change]) -> Iterator[Job]:
    for job, deleted in changes:
        leaving = job["status"]["reason"] == "Deleted"
        yield job_of(job, deleted=deleted)
        if base.is_over(job) and not leaving:
            return


def _log_warning(text: str) -> None:
    import logging

    logging.getLogger("paceline").warning("%s", text)
