"""Reads manifests from files or from Python, and adds what the flags give."""

import json
import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO

from paceline.api.documents import MAX_BYTES, Document, read_documents
from paceline.client.manifests.overrides import Override, overridden
from paceline.errors import InputError
from paceline.formats import read_bundle
from paceline.formats.bundle import Bundle
from paceline.formats.flyte import binary
from paceline.frameworks.helpers import without_helpers

_SUFFIXES = (".yaml", ".yml", ".json")


def read_files(
    filenames: Sequence[Any],
    *,
    command: str | None = None,
    image: str | None = None,
    placeholders: Sequence[str] = (),
    task_type: str | None = None,
    overrides: Sequence[Override] = (),
    to_run: bool = True,
) -> Bundle:
    """Returns the objects in the files. A dict or a builder can replace a file.

    If `to_run` is false, an unfilled placeholder is only a warning, and the caller must handle a
    job that lacks its runtime.
    """
    if not filenames:
        raise InputError("name a manifest with -f FILE")
    documents = [document for each in filenames for document in _given(each, task_type)]
    documents = overridden(documents, overrides)
    bundle = read_bundle(documents, _split(command), _values(placeholders), task_type)
    if not (bundle.jobs or bundle.requests or bundle.sharing or bundle.missing_runtimes):
        empty = f"{', '.join(map(_name_of, filenames))}: no job in it"
        if not bundle.runtimes:
            held = "".join(f", only {label_of(each)}" for each in bundle.companions[:1])
            raise InputError(f"{empty}{held}; a job has kind: PacelineJob")
        empty += "; a runtime is not stored, so pass it with -f beside each TrainJob that uses it"
        if to_run:
            raise InputError(empty)
        bundle.warnings.append(empty)
    if to_run and (missing := bundle.missing_runtimes + bundle.unfilled):
        raise InputError("\n".join(missing))
    bundle.warnings += bundle.unfilled
    for at, (job, document) in enumerate(bundle.jobs if image else ()):
        for role in without_helpers(job).spec.roles:
            job = job.with_role(role, image=image)
        bundle.jobs[at] = job, document
    return bundle


def label_of(document: Document) -> str:
    value = document.value
    return f"the {value['kind']} {value['metadata']['name']} ({value['apiVersion']})"


def _split(command: str | None) -> list[str] | None:
    try:
        return shlex.split(command) if command else None
    except ValueError as error:
        raise InputError(f"--command: {str(error).lower()}") from None


def _values(placeholders: Sequence[str]) -> dict[str, str]:
    values = {}
    for each in placeholders:
        name, equals, value = each.partition("=")
        if not (equals and (name := name.strip("{}.$ "))):
            raise InputError(f"--placeholder {each}: write NAME=VALUE, as in outputPrefix=out")
        values[name] = value
    return values


def _documents(source: str, file: BinaryIO, task_type: str | None) -> list[Document]:
    if binary.is_binary(source, data := file.read(MAX_BYTES + 1)):
        return [binary.read_document(source, data, task_type)]
    return read_documents(source, data)


def _name_of(source: object) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "<manifest>"


def _given(source: object, task_type: str | None) -> Iterator[Document]:
    if isinstance(source, str) and "\n" in source:
        raise InputError(
            "this is the text of a manifest, not a file name; pass a path, a dict or a JobBuilder"
        )
    if isinstance(source, str | os.PathLike):
        return _read(_name_of(source), task_type)
    from paceline.api.builder import JobBuilder

    value = source.build() if isinstance(source, JobBuilder) else source
    if not isinstance(value, Mapping):
        kind = type(source).__name__
        raise InputError(f"a manifest is a JobBuilder, a dict or the path of a file, not {kind}")
    # By way of its text, so that it meets the same limits as a file.
    try:
        text = json.dumps(value, indent=1, default=_as_data, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"a manifest can contain only plain data: {error}") from None
    return iter(read_documents(_name_of(source), text.encode()))


def _as_data(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"{value!r} is not")


def _read(name: str, task_type: str | None) -> Iterator[Document]:
    try:
        if name == "-":
            yield from _documents("<stdin>", sys.stdin.buffer, task_type)
        elif os.path.isdir(name):
            for inner in sorted(os.listdir(name)):
                path = os.path.join(name, inner)
                if inner.lower().endswith(_SUFFIXES) and os.path.isfile(path):
                    yield from _read(path, task_type)
        else:
            with open(name, "rb") as file:
                yield from _documents(name, file, task_type)
    except OSError as error:
        raise InputError(f"{name}: cannot read it: {error.strerror}") from None
