"""Compiler caches pass from pod to pod, through the operator's real parser and recorder."""

import asyncio
import io
import json
import os
import shutil
import zipfile
from types import SimpleNamespace

import pytest

from paceline.api.status import Phase, Status
from paceline.controller.recorders import caches
from paceline.controller.recorders.base import Sender
from paceline.controller.recorders.caches import CacheBudget, CacheRecorder
from paceline.controller.supervisors.messages import read_message
from paceline.protocol.caches import PART_BYTES
from paceline.protocol.messages import encode
from paceline.supervisor.files import cache_transfer
from paceline.supervisor.files.compiler_caches import unpack

KERNEL, EXTENSION = "tmp/torchinductor_me/ab/kernel.so", "home/.cache/torch_extensions/op/op.o"


class Pod:
    """Each new pod gets the same paths, with nothing in them."""

    def __init__(self, root, recorder, role="worker", env=(), volumes=()):
        self.root, self.said, self._recorder, self._role = root, [], recorder, role
        shutil.rmtree(root)
        root.mkdir()
        env = {"TMPDIR": f"{root}/tmp", "HOME": f"{root}/home", **dict(env)}
        setup = {"main": {"env": env}, "scratch": str(root)}
        self.transfer = cache_transfer.CacheTransfer(setup, volumes, self._ask, self.said.append)
        asyncio.run(self.transfer.download())

    async def _ask(self, topic, rank, round_, body):
        asked = {"id": 1, "topic": topic, "rank": rank, "round": round_, "body": body}
        question = read_message(encode({"question": asked}))["question"]
        answer = await self._recorder.answer(Sender((self._role, 0), 1), question)
        return json.loads(encode({"body": answer}))

    def write(self, name, data):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(data)

    def compile(self, files):
        for name, data in files.items():
            self.write(name, data)
        for _ in range(2):  # the first look sees the change, and the second that it has ended
            asyncio.run(self.transfer.upload())

    def files(self):
        found = (path for path in self.root.rglob("*") if path.is_file())
        return {str(path.relative_to(self.root)): path.read_bytes() for path in found}


@pytest.fixture
def recorder():
    return CacheRecorder(CacheBudget())


def test_a_new_pod_gets_the_files_with_their_dates_and_passes_them_on(tmp_path, recorder):
    files = {KERNEL: os.urandom(3 * PART_BYTES), EXTENSION: b"op"}
    unwanted = ["home/.cache/torch_extensions/op/lock", "tmp/torchinductor_me/locks/a", "tmp/other"]
    Pod(tmp_path, recorder).compile(files | dict.fromkeys(unwanted, b"x"))
    date = (tmp_path / EXTENSION).stat().st_mtime_ns
    second = Pod(tmp_path, recorder)
    assert second.files() == files and (tmp_path / EXTENSION).stat().st_mtime_ns == date
    second._recorder = new_operator = CacheRecorder(CacheBudget())
    second.compile({})
    assert Pod(tmp_path, new_operator).files() == files


def test_a_waiting_spare_gets_each_new_cache_once(tmp_path, recorder):
    spare = Pod(tmp_path, recorder)
    Pod(tmp_path, recorder).compile({KERNEL: b"code"})
    for expected in ({KERNEL: b"code"}, {}):
        (tmp_path / KERNEL).unlink()
        asyncio.run(spare.transfer.download())
        assert spare.files() == expected


def test_a_cache_is_not_sent_while_it_changes(tmp_path, recorder):
    pod = Pod(tmp_path, recorder)
    for size in (1, 2, 3):
        pod.write(KERNEL, b"x" * size)
        asyncio.run(pod.transfer.upload())
    assert Pod(tmp_path, recorder).files() == {}


def test_the_largest_cache_is_kept(tmp_path, recorder):
    small, large = Pod(tmp_path, recorder), Pod(tmp_path, recorder)
    for pod, data in [(small, b"a"), (large, b"abc"), (small, b"ab")]:
        pod.compile({KERNEL: data})
    assert Pod(tmp_path, recorder).files() == {KERNEL: b"abc"}


def test_a_cache_reaches_no_other_role_and_no_other_kind_of_cpu(tmp_path, recorder, monkeypatch):
    Pod(tmp_path, recorder).compile({KERNEL: b"code"})
    assert Pod(tmp_path, recorder).files() == {KERNEL: b"code"}
    assert Pod(tmp_path, recorder, role="ps").files() == {}
    monkeypatch.setattr(cache_transfer, "machine", lambda: "another")
    assert Pod(tmp_path, recorder).files() == {}


@pytest.mark.parametrize("how", ["variable", "volume", "volume inside"])
def test_a_cache_that_the_user_has_placed_is_neither_read_nor_written(tmp_path, recorder, how):
    own = {
        "variable": {"env": {"TORCHINDUCTOR_CACHE_DIR": f"{tmp_path}/tmp/torchinductor_me"}},
        "volume": {"volumes": [f"{tmp_path}/tmp/"]},
        "volume inside": {"volumes": [f"{tmp_path}/tmp/torchinductor_me/ab/"]},
    }[how]
    Pod(tmp_path, recorder, **own).compile({KERNEL: b"private", EXTENSION: b"op"})
    pod = Pod(tmp_path, recorder)
    assert pod.files() == {EXTENSION: b"op"}
    pod.compile({KERNEL: b"code"})
    assert Pod(tmp_path, recorder, **own).files() == {EXTENSION: b"op"}


@pytest.mark.parametrize("limit", ["MAX_JOB_BYTES", "MAX_TOTAL_BYTES"])
def test_a_cache_that_does_not_fit_takes_no_memory(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(caches, limit, 2 * PART_BYTES)
    recorder = CacheRecorder(budget := CacheBudget())
    (pod := Pod(tmp_path, recorder)).compile({KERNEL: os.urandom(3 * PART_BYTES)})
    assert budget.used == 0 and "no room" in pod.said[0]
    assert Pod(tmp_path, recorder).files() == {}


@pytest.mark.parametrize(
    "status", [None, Status(Phase.FAILED), Status().with_internal(restart="now")]
)
def test_the_memory_is_freed_by_a_deletion_an_end_or_a_restart(tmp_path, status):
    recorder = CacheRecorder(budget := CacheBudget())
    Pod(tmp_path, recorder).compile({KERNEL: b"code"})
    recorder.after_store(SimpleNamespace(before=Status(), status=Status(Phase.SUSPENDED)))
    assert budget.used > 0
    if status:
        recorder.after_store(SimpleNamespace(before=Status(), status=status))
    else:
        recorder.close()
    assert budget.used == 0 and Pod(tmp_path, recorder).files() == {}


def test_a_busy_operator_lets_new_pods_compile(tmp_path, recorder, monkeypatch):
    Pod(tmp_path, recorder).compile({KERNEL: os.urandom(1000)})
    monkeypatch.setattr(caches, "BYTES_A_SECOND", 1)
    assert [bool(Pod(tmp_path, recorder).files()) for _ in range(2)] == [True, False]


def test_a_damaged_archive_leaves_no_file_and_does_not_stop_the_pod(tmp_path, recorder):
    Pod(tmp_path, recorder).compile({KERNEL: os.urandom(1000)})
    (archive,) = recorder._held.values()
    archive.data[500] ^= 1
    pod = Pod(tmp_path, recorder)
    assert pod.files() == {} and "damaged" in pod.said[0]


def test_an_archive_cannot_write_outside_its_directory(tmp_path):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as packed:
        packed.writestr("../outside", "x")
    with pytest.raises(ValueError, match="outside"):
        unpack(archive, str(tmp_path / "cache"))
    assert not any(tmp_path.iterdir())
