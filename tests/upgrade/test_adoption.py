"""Jobs that the last release has started go on under this one."""

import os
import shutil
import signal

import psutil
import pytest
from upgrade.releases import LAST, Release, lost

from harness import ACTOR, ROOT, alive, manifest, stop_controller, supervisor_of, until
from paceline.client.standalone import transport


@pytest.fixture(autouse=True)
def old_api(monkeypatch):
    """The tests poll in the API version of the last release, until they call `undo`."""
    monkeypatch.setattr(transport, "API_VERSION", 1)
    return monkeypatch


@pytest.mark.slow
def test_jobs_in_every_phase_are_adopted_whole(owner, tmp_path, old_api):
    old = Release(LAST, tmp_path / "installed")
    old(owner, "controller", "start", "--capacity", "cpu=3")
    elastic = {"replicas": 1, "maxReplicas": 3, "resources": {"cpu": 1}}
    jobs = [
        manifest("running", **elastic),
        manifest("bereaved"),
        manifest("suspended"),
        manifest("succeeded", command=[*ACTOR, "print('all done'); sys.exit()"]),
        manifest("failed", command=[*ACTOR, "sys.exit('no good')"], policy={"backoffLimit": 1}),
    ]
    old(owner, "apply", "-f", owner.file(jobs))
    os.kill(owner.ranks(1, 1, "running")[0]["pid"], signal.SIGKILL)
    owner.ranks(2, 1, "running")
    old(owner, "scale", "running", "--replicas", 2)
    ranks = owner.ranks(3, 2, "running")
    old(owner, "apply", "-f", owner.file([manifest("queued", resources={"cpu": 2})]))
    owner.ranks(1, 1, "suspended")
    old(owner, "suspend", "suspended")
    (doomed,) = owner.ranks(1, 1, "bereaved")
    for name in ("running", "queued", "suspended", "succeeded", "failed"):
        owner.reaches(name.title(), name)
    before = {name: owner.job(name) for name in owner.names() if name != "bereaved"}
    assert before["running"]["status"]["counts"] == {"failures": 1, "disruptions": 0, "resizes": 1}
    assert str(old.package) in supervisor_of(owner, "worker", name="running").cmdline()[-2]
    assert psutil.Process(owner.controller_pid()).environ()["PYTHONPATH"] == str(old.package.parent)

    # As pip does, under the feet of the old supervisors. The old controller is still serving.
    shutil.rmtree(old.package)
    shutil.copytree(ROOT / "src/paceline", old.package)
    refusal = owner("get", code=1).stderr
    assert "run `paceline controller stop`" in refusal and "Running jobs keep training" in refusal
    assert owner("controller", "stop").stdout == "stopped\n"
    old_api.undo()
    os.kill(doomed["pid"], signal.SIGKILL)
    until(lambda: not alive(doomed["pid"]))
    owner("controller", "start")

    assert owner.reaches("Running", "bereaved", round=2)["counts"]["failures"] == 1
    for name, was in before.items():
        if name == "queued":  # why it waits is worded afresh
            was["status"] = {field: was["status"][field] for field in ("phase", "round", "counts")}
        if name == "suspended":  # so is how to resume it
            for each in (was["status"], *was["status"]["conditions"]):
                if "paceline resume" in each.get("message", ""):
                    del each["message"]
        assert not lost(was, owner.job(name))
    assert all(alive(rank["pid"]) for rank in ranks)
    assert "all done" in owner("logs", "succeeded").stdout
    assert "no good" in owner("why", "failed").stdout

    os.kill(ranks[1]["pid"], signal.SIGKILL)
    supervisors = [rank["supervisor"] for rank in ranks]
    assert [rank["supervisor"] for rank in owner.ranks(4, 2, "running")] == supervisors
    owner("scale", "running", "--replicas", 3)  # so that both releases' supervisors share a round
    mixed = owner.ranks(5, 3, "running")
    assert [rank["supervisor"] for rank in mixed[:2]] == supervisors
    assert len({(rank["env"]["MASTER_PORT"], rank["env"]["WORLD_SIZE"]) for rank in mixed}) == 1
    assert owner.finish("running")["counts"] == {"failures": 2, "disruptions": 0, "resizes": 2}

    owner("resume", "suspended")
    assert [owner.finish(name)["round"] for name in ("queued", "suspended")] == [1, 2]
    assert [len(owner.events(job=name)) for name in ("succeeded", "failed")] == [1, 2]


def test_a_supervisor_that_needs_a_warm_parent_after_an_upgrade_starts_its_ranks(
    owner, tmp_path, old_api
):
    old = Release(LAST, tmp_path / "installed")
    owner.write("run.sh", f"touch waits; until [ -e go ]; do sleep 0.1; done; torchrun {ACTOR[1]}")
    old(owner, "apply", "-f", owner.file([manifest(command=["sh", "run.sh"])]))
    until((owner.folder / "waits").exists)
    shutil.rmtree(old.package)
    shutil.copytree(ROOT / "src/paceline", old.package)
    owner.write("go", "")
    owner.ranks(1, 1)
    stop_controller(owner.home)
    old_api.undo()
    assert owner.finish()["counts"]["failures"] == 0
