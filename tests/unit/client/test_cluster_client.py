"""The parts of the cluster's client that need no cluster."""

import asyncio
import io
import os
import random
import subprocess
import sys
import tarfile
from types import SimpleNamespace

import pytest

from paceline.api.commands import Cancel, Delete, DumpStacks, Restart, Resume, Scale, Suspend
from paceline.api.manifest import Job
from paceline.api.status import Status
from paceline.api.submission import Submission
from paceline.backends.kubernetes import conventions
from paceline.backends.standalone.cached_job import CachedJob
from paceline.cli.output import terminal
from paceline.client.kubernetes.archive import pack
from paceline.client.kubernetes.client import incidents_since
from paceline.client.kubernetes.commands import patch_for, send
from paceline.client.kubernetes.connection import Connection
from paceline.client.kubernetes.target import ClusterTarget
from paceline.client.kubernetes.transcript import Transcript
from paceline.client.kubernetes.view import view_of
from paceline.errors import InputError
from paceline.frameworks import apply_defaults
from paceline.protocol.commands.torchrun import build


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return str(folder)


def test_an_archive_holds_the_code_and_nothing_else(tmp_path):
    junk = [".env", ".git/HEAD", "lib/__pycache__/a.pyc", "env/pyvenv.cfg", "env/bin/python"]
    folder = fill(tmp_path / "code", dict.fromkeys(["go.sh", "lib/a.py", *junk], b"x"))
    fill(tmp_path, {"common.py": b"shared"})
    os.chmod(f"{folder}/go.sh", 0o700)
    for name, target in [("common.py", "../common.py"), ("lib/loop", ".."), ("broken", "nowhere")]:
        os.symlink(target, f"{folder}/{name}")
    os.mkfifo(f"{folder}/pipe")
    with tarfile.open(fileobj=io.BytesIO(pack(folder).data)) as tar:
        modes = {member.name: member.mode for member in tar}
        assert modes == {"common.py": 0o644, "go.sh": 0o755, "lib": 0o755, "lib/a.py": 0o644}
        assert tar.extractfile("common.py").read() == b"shared"


def test_only_a_change_of_content_changes_an_archive(tmp_path):
    first = pack(fill(tmp_path / "one", {"a": b"1", "b": b"2"}))
    folder = fill(tmp_path / "two", {"b": b"2", "a": b"1"})
    os.utime(f"{folder}/a", (1, 1))
    assert pack(folder) == first
    assert pack(fill(tmp_path / "two", {"a": b"3"})).digest != first.digest


def test_a_folder_that_is_too_large_is_refused_by_its_largest_files(tmp_path):
    with pytest.raises(InputError, match="no file in it"):
        pack(str(tmp_path))
    noise = random.Random(0).randbytes
    pack(fill(tmp_path, {"a.py": b"x", "text": b"x" * (4 << 20), "w/one.pt": noise(750 << 10)}))
    with pytest.raises(InputError, match=r"768 KiB.*text \(4.0 MiB\), w/one.pt \(750 KiB\), two"):
        pack(fill(tmp_path, {"two.pt": noise(20 << 10)}))
    os.truncate(tmp_path / "text", 1 << 36)
    with pytest.raises(InputError, match=r"before compression; the largest: text"):
        pack(str(tmp_path))


def line(time, text):
    return f"2026-01-01T00:00:{time:012.9f}Z [rank 0, round 1] {text}\n"


def read(transcript, *lines):
    since = transcript.begin()
    for each in lines:
        transcript.add(each.encode(errors="surrogateescape"))
    return since


def texts(transcript):
    return [record.text.decode(errors="replace") for record in transcript.take()]


def test_lines_are_told_apart_by_source_and_round():
    transcript, stamp = Transcript("worker", "1"), b"2026-01-01T01:00:01.5+01:00 "
    for text in [b"[rank 3, round 2] a", b"[setup, round 2] ", b"[paceline, round 3] c", b"Oops"]:
        assert transcript.add(stamp + text + b"\n")
    assert transcript.add(stamp + b"[rank 9, round 9] bare", b"[rank 1, round 4] ")
    assert not transcript.add(b"unable to retrieve container logs")
    records = list(transcript.take())
    assert {(each.time, each.replica) for each in records} == {(1767225601.5, "worker-1")}
    assert [(each.source, each.round, each.text) for each in records] == [
        ("3", 2, b"a"),
        ("@setup", 2, b""),
        ("@paceline", 3, b"c"),
        ("@paceline", 3, b"Oops"),
        ("1", 4, b"[rank 9, round 9] bare"),
    ]


@pytest.mark.parametrize("cut", range(6))
def test_a_log_that_is_read_again_repeats_and_loses_nothing(cut):
    log = [line(1, "a"), line(1.5, "b"), line(1.5, "b"), line(1.5, "c"), line(2, "d")]
    transcript = Transcript("worker", "0")
    assert read(transcript, *log[:cut]) is None
    read(transcript, *log)
    assert read(transcript, *log) == "2026-01-01T00:00:02Z"
    assert texts(transcript) == list("abbcd")


@pytest.mark.parametrize("seen", range(8))
@pytest.mark.parametrize(("start", "end"), [(0, 7), (2, 7), (2, 5)])
def test_a_tail_adds_just_what_was_not_seen_though_its_times_are_earlier(seen, start, end):
    words = ["same", "same", "same", "same", "\udcff", "b", "c"]
    written = [1, 2, 3, 4, 4, 4, 4]  # the last four in one write
    transcript = Transcript("worker", "0")
    read(transcript, *(line(written[n] + 0.1 + n / 100, words[n]) for n in range(seen)))
    words[4] = "\ufffd"
    gap = transcript.end_with("".join(line(written[n], words[n]) for n in range(start, end)))
    assert texts(transcript) == words[:seen] + words[max(seen, start) : end]
    assert gap == (seen <= start)


def stored(annotations=None, **role):
    return {
        "metadata": {
            "name": "job",
            "namespace": "team",
            "uid": "u",
            "creationTimestamp": "2026-01-01T00:00:00.000000Z",
            "managedFields": [{}],
            "annotations": annotations or {},
        },
        "spec": {"roles": {"worker": role}, "scale": {"worker": 1}},
    }


def test_a_job_written_with_kubectl_looks_like_a_local_one():
    role = {"command": ["torchrun", "--nproc-per-node=2", "a.py"]}
    head = {"apiVersion": "paceline.dev/v1", "kind": "PacelineJob"}
    metadata = {"name": "job", "namespace": "team", "annotations": {"a": "b"}}
    written = head | {"metadata": metadata, "spec": {"roles": {"worker": role}}}
    entry = CachedJob(
        "u", 1767225600, apply_defaults(Job.model_validate(written))[0], Submission("/")
    )
    job = stored({"a": "b", conventions.RESTART: "token"}, **role)
    job["status"] = entry.status.dump() | {"observedGeneration": 1, "selector": "", "workers": 0}
    assert view_of(job) == entry.view()


@pytest.mark.parametrize(
    ("notes", "command", "annotations", "spec"),
    [
        ({}, Scale(2), {conventions.SCALED_FROM: '{"worker": 1}'}, {"scale": {"worker": 2}}),
        ({}, Suspend(), {}, {"runPolicy": {"suspend": True}}),
        ({}, Resume(), {}, {}),
        ({conventions.RESTART: "a"}, Restart("b"), {conventions.RESTART: "b"}, {}),
        ({conventions.RESTART: "a"}, DumpStacks("b"), {conventions.STACKS: "b"}, {}),
        ({}, Cancel(), {conventions.STOP: "grace"}, {}),
        ({conventions.STOP: "grace"}, Cancel(force=True), {conventions.STOP: "now"}, {}),
        ({conventions.STOP: "now"}, Cancel(), {}, {}),
        ({}, Delete(force=True), {conventions.STOP: "now"}, {}),
    ],
)
def test_a_command_patches_only_what_it_changes(notes, command, annotations, spec):
    job = stored(notes, command=["true"], maxReplicas=2)
    assert patch_for(job, command) == {"metadata": {"annotations": annotations}, "spec": spec}


@pytest.mark.parametrize("notes", [{}, {conventions.WORKDIR: "job-code"}])
def test_a_restart_warns_that_it_keeps_the_code_from_workdir(notes):
    job = stored(notes, command=["true"])
    job["metadata"]["resourceVersion"] = "1"

    async def get(*_):
        return job

    async def patch(*_):
        return job | {"status": Status().with_internal(restart="token").dump()}

    warnings = []
    connection = Connection(SimpleNamespace(get=get, patch=patch), "prod", warnings.append)
    asyncio.run(send(connection, view_of(job), Restart("token")))
    assert ["keeps the code from --workdir" in each for each in warnings] == [True] * len(notes)


def test_a_watch_takes_the_incidents_that_it_has_missed_from_the_history():
    kinds = ["failure", "resize", "failure", "disruption", "failure"]
    recorded = [{"number": number, "kind": kind} for number, kind in enumerate(kinds, 1)]
    counts = {"failures": 2, "disruptions": 1, "resizes": 1}
    status = {"counts": counts, "incident": {"kind": "disruption"}}
    found = incidents_since(status, recorded, after=1)
    assert [(each["number"], each["kind"], each["counts"]["failures"]) for each in found] == [
        (2, "resize", 1),
        (3, "failure", 2),
        (4, "disruption", 2),
    ]
    assert incidents_since(status, [], after=1) == found[-1:]
    assert incidents_since(status, recorded, after=4) == []


def test_a_job_with_no_status_says_why_and_can_be_stopped():
    assert "no operator has seen it" in view_of(stored())["status"]["message"]
    status = view_of(stored({conventions.STOP: "grace"}))["status"]
    assert (status["phase"], status["reason"]) == ("Failed", "Cancelled")


def test_an_invalid_job_can_still_be_shown():
    spec = view_of(stored(template={"spec": {"containers": 1}}))["spec"]
    assert (spec["framework"], spec["runPolicy"]["gracePeriodSeconds"]) == ("pytorch", 30)


def test_the_local_commands_import_nothing_heavy():
    names = ("get", "run", "logs", "wait", "control", "delete")
    modules = ", ".join(f"paceline.cli.commands.{name}" for name in names)
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"aiohttp", "asyncio", "kubernetes_asyncio", "pydantic", "yaml"} & set(loaded)


def test_a_script_for_a_cluster_must_be_sent_or_be_in_the_image(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(fill(tmp_path, {"code/train.py": b"", "code/.hidden.py": b"", "out.py": b""}))
    monkeypatch.setenv("PYTHON_EXEC", "/local/python")

    def command(target, workdir="code", **flags):
        cluster = ClusterTarget("prod", None)
        sent = cluster.submission(workdir, (), ignore_resources=False)
        return cluster.script_role(build(flags, [target], {}), "i", workdir, sent, terminal.warn)[
            "command"
        ]

    assert command("train.py") == ["python", "-u", "train.py"]
    assert command(str(tmp_path / "code/train.py"))[2] == "./train.py"
    assert command("/app/train.py")[2] == "/app/train.py"
    assert command("only-in-the-image", **{"no-python": "1"}) == ["only-in-the-image"]
    for target, said in [
        ("out.py", "does not exist in --workdir code"),
        ("../out.py", "not sent"),
        (".hidden.py", "not sent"),
    ]:
        with pytest.raises(InputError, match=said):
            command(target)
    with pytest.raises(InputError, match="gpu depends on a node"):
        command("train.py", **{"nproc-per-node": "gpu"})
    assert not capsys.readouterr().err
    command("out.py", None)
    assert "add --workdir ." in capsys.readouterr().err
