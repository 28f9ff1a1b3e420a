"""Which code a job keeps: what a command may write, big folders, and pods that share a volume."""

import asyncio
import os
from types import SimpleNamespace

import pytest

from paceline.api.status import Status
from paceline.controller.recorders import code as recorder_module
from paceline.controller.recorders.base import Sender
from paceline.controller.recorders.code import CodeRecorder
from paceline.supervisor.inside.startup.pinned_commands import may_have_written, write_targets
from paceline.supervisor.inside.startup.pinned_snapshot import UNKNOWN, Snapshot, read_object
from paceline.supervisor.pinning import shared_code
from paceline.supervisor.pinning import snapshot as code_snapshot
from paceline.supervisor.pinning.search_paths import search_paths_of
from paceline.supervisor.pinning.shared_code import SharedCode, volumes_in


@pytest.mark.parametrize(
    ("command", "writes"),
    [
        ("sed -i 's/a/b/' config.py && python train.py", True),
        ('FILE=config.py; sed -i s/a/b/ "$FILE"', True),
        ("cat > config.py <<E", True),
        ("cp presets/small.py config.py", True),
        ("cp presets/config.py .", True),
        ("git -C . pull && python train.py", True),
        ("python -m grpc_tools.protoc a.proto", True),
        ("./generate --out=config.py", True),
        ("cp config.py $OUT/ && python train.py config.py", False),
        ("tar xf data.tar -C /scratch; torchrun train.py config.py > log", False),
        ("git rev-parse HEAD; echo make sure; cat config.py", False),
        ("CONFIG=config.py; python train.py $CONFIG", False),
    ],
)
def test_whether_a_command_may_have_changed_a_file(command, writes):
    path = "/home/me/project/config.py"
    assert may_have_written(write_targets(command), path, is_new=False, kept_date=False) == writes


def sources_in(folder):
    snapshot = Snapshot(str(folder))
    return {
        os.path.basename(path): read_object(snapshot.objects, name).decode()
        for path, name in snapshot.files().items()
    }


def test_a_data_set_is_hardly_looked_at_and_new_results_change_no_copy(tmp_path):
    work, objects = tmp_path / "work", code_snapshot.ObjectStore(str(tmp_path / "objects"))
    for name in ("train.py", "src/models/kv_cache/net.py", *(f"data/{n}.jpg" for n in range(999))):
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text(name)
    places = search_paths_of(["python", "train.py"], {"PATH": ""}, str(work))
    first = code_snapshot.take(places, objects)
    code_snapshot.attach(str(tmp_path / "job"), first, objects)
    assert sorted(sources_in(tmp_path / "job")) == ["net.py", "train.py"]
    assert Snapshot(str(tmp_path / "job")).find(f"{work}/data/x.py")[1] == UNKNOWN
    (work / "runs/1").mkdir(parents=True)
    (work / "runs/1/last.pt").write_text("weights")
    assert code_snapshot.take(places, objects).root == first.root


def test_only_volumes_that_others_can_change_count():
    mounts = [
        "/ / rw - overlay overlay rw",
        "/ /my\\040code rw shared:1 - nfs4 server:/ rw",
        "/var/lib/kubelet/pods/u/volumes/kubernetes.io~empty-dir/w /clone rw - ext4 /dev/sda rw",
        "/ /memory rw - tmpfs tmpfs rw",
        "/srv/code /host rw - ext4 /dev/sda rw",
        "/var/lib/kubelet/pods/u/etc-hosts /etc/hosts rw - ext4 /dev/sda rw",
        "/var/lib/kubelet/pods/u/volumes/kubernetes.io~configmap/c /etc/code ro - ext4 /dev/sda rw",
    ]
    found = volumes_in("\n".join(f"1 2 0:3 {each}" for each in mounts))
    assert found == ("/my code/", "/host/", "/etc/code/")


class Cluster:
    """Supervisors' and operator's own code, with calls in place of the network between them."""

    seconds_between_writes = 0

    def __init__(self, folder):
        self.folder, self.records, self.pods = folder, {}, []
        self.restart_operator()

    def restart_operator(self):
        self.recorder = CodeRecorder(self)
        for pod in self.pods:
            self.recorder.on_message(pod.sender, pod.published)

    async def load(self, name):
        return self.records.get(name)

    async def save(self, name, body):
        self.records[name] = body

    async def start_pod(self, name, token=""):
        pod = SimpleNamespace(sender=Sender((name, 0), 1), published={})
        order = {"code": token, "place": {"group_rank": 0}}
        main = {"command": ["python", "train.py"], "env": {"PATH": ""}, "cwd": f"{self.folder}/v"}

        def publish(kind, state):
            pod.published[kind] = state
            self.recorder.on_message(pod.sender, pod.published)

        def report(waiting_for):
            if waiting_for:
                raise InterruptedByWait(waiting_for)

        context = SimpleNamespace(setup={"main": main}, order=lambda: order, report=report)
        code = SharedCode(context, SimpleNamespace(publish=publish), f"{self.folder}/{name}")
        code._ask = lambda body: self.recorder.answer(pod.sender, {"body": body})
        await code.on_order(order)
        self.pods.append(pod)
        return sources_in(self.folder / name / "current")


class InterruptedByWait(Exception):
    pass


def test_pods_get_the_first_pods_code_or_else_wait_for_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_code, "volumes_in", lambda _: (f"{tmp_path}/v/",))
    monkeypatch.setattr(recorder_module, "RETURN_SECONDS", 0)
    (volume := tmp_path / "v").mkdir()
    first = {"train.py": "import model", "model.py": "SECRET = 1", "unused.py": "old"}
    for name, text in first.items():
        (volume / name).write_text(text)

    async def story():
        cluster = Cluster(tmp_path)
        assert await asyncio.gather(*map(cluster.start_pod, "ab")) == [first, first]
        assert "SECRET" not in str(cluster.records)
        (volume / "model.py").write_text("edited")
        (volume / "unused.py").write_text("new")
        cluster.restart_operator()
        assert await cluster.start_pod("c") == first

        cluster.pods.clear()
        cluster.restart_operator()
        with pytest.raises(InterruptedByWait, match=r"model\.py has changed.*paceline restart"):
            await cluster.start_pod("d")
        (volume / "model.py").write_text(first["model.py"])
        assert await cluster.start_pod("d") == first | {"unused.py": "new"}
        (volume / "model.py").write_text("edited")
        assert (await cluster.start_pod("e", "restarted"))["model.py"] == "edited"

    asyncio.run(story())


def test_an_edit_on_a_volume_while_the_job_is_queued_needs_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_code, "volumes_in", lambda _: (f"{tmp_path}/v/",))
    (tmp_path / "v").mkdir()
    (script := tmp_path / "v" / "train.py").write_text("code")

    async def start(name, written, restart=""):
        os.utime(script, (written, written))
        cluster = Cluster(tmp_path)
        status = Status(start_time=2000).with_internal(restart=restart)
        cluster.recorder.after_store(SimpleNamespace(status=status, created=1000))
        return await cluster.start_pod(name, restart)

    with pytest.raises(InterruptedByWait, match=r"train\.py was edited.*paceline restart"):
        asyncio.run(start("edited", 1500))
    for case in [("accepted", 1500, "restarted"), ("submitted", 999), ("cloned", 2001)]:
        assert asyncio.run(start(*case)) == {"train.py": "code"}
