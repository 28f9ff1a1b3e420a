"""Validates the objects of a set of manifests for a target, and submits them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeVar

from paceline.api.commands import Restart
from paceline.api.documents import Document
from paceline.api.manifest import Job, Manifest
from paceline.api.model import load
from paceline.api.queues import QueueAlias
from paceline.api.rules import Mode
from paceline.api.scaling import ScaleRequest
from paceline.client.base import Client
from paceline.client.manifests.reading import label_of, read_files
from paceline.client.targets import Target, Warn
from paceline.errors import FieldError, InputError
from paceline.formats.bundle import Bundle
from paceline.formats.kubeflow.aimaster_status import take_restart
from paceline.json_types import Json

M = TypeVar("M", bound=Manifest)
_LIVE = ("Starting", "Running", "Restarting", "Scaling")


class Manifests:
    def __init__(self, bundle: Bundle, submission: Json, target: Target, warn: Warn) -> None:
        """Validates every document, and reports the warnings. Raises InputError."""
        namespace = target.namespace
        self.requests = [_placed(new, source, namespace) for new, source in bundle.requests]
        self._request_documents = [document for _, document in bundle.requests]
        self.queue_objects = [_placed(new, source, namespace) for new, source, _ in bundle.sharing]
        self.queue_results: list[Json] = []  # set by `submit`
        self._written = [written for _, _, written in bundle.sharing]
        self.jobs: list[Job] = []
        self._documents = [document for _, document in bundle.jobs]
        problems = []
        self.submission = target.with_other_objects(submission, bundle)
        for job, document in bundle.jobs:
            try:
                job = job.with_metadata(namespace=namespace_of(job.metadata.namespace, namespace))
                self.jobs.append(job)
                bundle.warn(document, target.validate(job, self.submission))
            except FieldError as error:
                problems.append(document.locate(error.path, error.problem))
        if problems:
            raise InputError("\n".join(problems))
        for text in bundle.warnings:
            warn(text)

    def only_job(self, verb: str, name: str | None) -> Json:
        """Returns the only job, or raises InputError. `revise` checks its name."""
        if self.requests or len(self.jobs) != 1:
            held = "a scale request" if self.requests else len(self.jobs)
            raise InputError(
                f"{verb} takes one job, and the input has {held}; use `paceline apply`"
            )
        return (self.jobs[0] if name is None else self.jobs[0].with_metadata(name=name)).dump()

    def revise(self, manifest: Json) -> None:
        """Replaces the only job. Raises FieldError."""
        if manifest != self.jobs[0].dump():
            self.jobs = [load(Job, manifest)]

    def submit(self, client: Client, mode: Mode, *, dry_run: bool = False) -> list[Json]:
        """Applies the queue objects and then the jobs, so that no job starts without its quota."""
        if self.queue_objects:
            # Nothing can be tried in a namespace that is yet to be made.
            kinds = [each["kind"] for each in self.submission.get("objects", ())]
            if self.jobs and not dry_run and "Namespace" not in kinds:
                self._submit_jobs(client, mode, dry_run=True)
            self._apply_queue_objects(client, dry_run=dry_run)
        return self._submit_jobs(client, mode, dry_run=dry_run)

    def _submit_jobs(self, client: Client, mode: Mode, *, dry_run: bool) -> list[Json]:
        taken = [take_restart(job) for job in self.jobs]
        manifests = [job.dump() for job, _ in taken]
        with located(self._documents):
            items = client.submit(manifests, self.submission, mode, dry_run=dry_run)
        for item, (_, restarts) in zip(items, taken, strict=True):
            existed = item["result"] in ("configured", "unchanged")
            if restarts and existed and not dry_run and item["job"]["status"]["phase"] in _LIVE:
                item |= {"job": client.send_command(item["job"], Restart()), "result": "restarted"}
        return items

    def _apply_queue_objects(self, client: Client, *, dry_run: bool) -> None:
        entries = []
        for new, written in zip(self.queue_objects, self._written, strict=True):
            if isinstance(new, QueueAlias):
                new = new.with_metadata(namespace=new.metadata.namespace or client.namespace)
            entries.append({"native": new.dump(), "written": written.value})
        with located(self._written):
            self.queue_results = client.apply_queue_objects(
                entries, self.submission, dry_run=dry_run
            )

    def apply_scale_requests(
        self, client: Client, mode: Mode, *, dry_run: bool = False
    ) -> list[Json]:
        """Applies the scale requests, and returns their results."""
        manifests = [request.dump() for request in self.requests]
        if not manifests:
            return []
        with located(self._request_documents):
            return client.apply_scale_requests(manifests, mode, dry_run=dry_run)


def names_in(
    filenames: Sequence[str], namespace: str | None, warn: Warn
) -> list[tuple[str | None, str]]:
    """Returns the namespace and name of each request, job and queue, in the order of deletion."""
    bundle = read_files(filenames, to_run=False)
    if bundle.missing_runtimes:
        raise InputError("\n".join(bundle.missing_runtimes))
    found, shared = [], [(new, source) for new, source, _ in bundle.sharing]
    for manifest, document in (*bundle.requests, *bundle.jobs, *shared):
        if not (name := manifest.metadata.name):
            problem = "has no fixed name; delete it by name or -l"
            raise InputError(document.locate(("metadata",), problem))
        kind = "" if isinstance(manifest, Job) else f"{manifest.kind.lower()}/"
        found.append((_placed(manifest, document, namespace).metadata.namespace, kind + name))
    for each in bundle.sources:
        warn(f"{label_of(each)} is not deleted; on a cluster, delete it with kubectl")
    return found


@contextlib.contextmanager
def located(documents: Sequence[Document]) -> Iterator[None]:
    try:
        yield
    except FieldError as error:
        raise InputError(documents[error.job or 0].locate(error.path, error.problem)) from None


def _placed(manifest: M, document: Document, namespace: str | None) -> M:
    """Puts an object into the namespace that -n names, if its kind has namespaces."""
    if not issubclass(type(manifest), Job | ScaleRequest | QueueAlias):
        return manifest
    with located([document]):
        namespace = namespace_of(manifest.metadata.namespace, namespace)
    return manifest.with_metadata(namespace=namespace)


def namespace_of(written: str | None, asked: str | None) -> str | None:
    if asked and written not in (None, asked):
        raise FieldError(("metadata", "namespace"), f"is not {asked}; remove it, or remove -n")
    return asked or written
