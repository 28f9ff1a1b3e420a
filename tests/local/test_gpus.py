"""Device assignment. No test machine has a GPU, so a script stands in for nvidia-smi."""

import os

import pytest

from harness import ACTOR, manifest, until

GPU = "nvidia.com/gpu"


@pytest.fixture
def four_gpus(owner):
    listing = "".join(f"echo '{n}, GPU-{n}{n}aa-bb'\n" for n in range(4))
    owner.write("bin/nvidia-smi", f"#!/bin/sh\n{listing}").chmod(0o755)
    owner.env["PATH"] = f"{owner.folder}/bin{os.pathsep}{owner.env['PATH']}"
    assert f"{GPU}=4" in owner("controller", "start").stdout
    return owner


def devices(user, name, count, round_=1):
    return [actor["env"].get("CUDA_VISIBLE_DEVICES") for actor in user.ranks(round_, count, name)]


def start(user, name, *flags, visible=None, code=0):
    env = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    return user("run", "--detach", "--name", name, *flags, ACTOR[1], env=env, code=code)


def test_one_gpu_per_rank_from_those_visible_and_never_another_jobs(four_gpus):
    user = four_gpus
    start(user, "a", "--nproc-per-node=2", visible="3,GPU-11aa")
    assert devices(user, "a", 2) == ["3,1", "3,1"]
    start(user, "b", "--nnodes=2")
    assert devices(user, "b", 2) == ["0", "2"]
    start(user, "c", visible="1")
    status = user.reaches("Queued", "c", replicas=0)
    assert status["message"] == "needs 1 GPU, with 0 free (in use by a, b)"
    user.finish("a")
    assert devices(user, "c", 1) == ["1"]


def test_a_job_that_can_never_fit_is_refused_unless_resources_are_ignored(four_gpus):
    user = four_gpus
    refusal = start(user, "a", "--nproc-per-node=5", code=2).stderr
    assert "needs 5 GPUs, but this machine has 4" in refusal
    assert "--ignore-resources" in refusal
    assert (
        "CUDA_VISIBLE_DEVICES allows 1"
        in start(user, "a", "--nnodes=2", visible="2", code=2).stderr
    )
    assert user.names() == []
    start(user, "a", "--nproc-per-node=2", "--ignore-resources", visible="2")
    assert devices(user, "a", 2) == ["2", "2"]
    start(user, "cpu", visible="")
    assert devices(user, "cpu", 1) == [""]
    start(user, "auto", "--nproc-per-node=gpu", visible="0,1,3")
    assert devices(user, "auto", 3) == ["0,1,3"] * 3


def test_a_gpu_is_free_only_once_its_holder_has_gone(four_gpus):
    user = four_gpus
    user.apply(manifest("slow", command=[*ACTOR, "on_term(lambda: None)"], resources={GPU: 4}))
    (holder,) = user.ranks(1, 1, "slow")
    user.apply(manifest("next", resources={GPU: 1}))
    user("suspend", "slow")
    until(lambda: user.events("term"))
    assert user.status("next")["phase"] == "Queued"
    user.tell(holder, "sys.exit(0)")
    user.reaches("Running", "next")


def test_capacity_is_enforced_and_remembered_and_a_job_starts_when_it_is_raised(owner):
    assert "NAME=AMOUNT" in owner("controller", "start", "--capacity", "cpu", code=2).stderr
    owner("controller", "start", "--capacity", "cpu=4")
    owner("controller", "stop")
    owner.apply(manifest("first", resources={"cpu": "1500m"}))
    owner.apply(manifest(replicas=3, maxReplicas=5, resources={"cpu": 1}))
    assert (
        owner.reaches("Queued", replicas=0)["message"]
        == "needs 3 cpu, with 2.5 free (in use by first)"
    )
    owner("controller", "start", "--capacity", "cpu=5.5")
    owner.ranks(1, 3)
    assert "worker-4 needs 1 cpu" in owner("scale", "job", "--replicas", 5).stderr
    owner.ranks(2, 4)
    owner.reaches("Running", reason="WaitingForCapacity")


def test_without_gpus_a_manifest_that_needs_one_is_refused_at_its_line(owner):
    owner("controller", "start", "--capacity", f"{GPU}=0")
    refusal = owner.apply(manifest("fine"), manifest(resources={GPU: 1}), code=2).stderr
    assert (
        f"{owner.line_of('resources')}: spec.roles.worker.resources: the job needs 1 GPU" in refusal
    )
    assert owner.names() == []


@pytest.mark.parametrize("how", ["fails", "is not on PATH"])
def test_a_gpu_stays_taken_when_the_next_controllers_nvidia_smi(four_gpus, how):
    user = four_gpus
    start(user, "a", visible="0")
    user.ranks(1, 1, "a")
    user("controller", "stop")
    if how == "fails":
        user.write("bin/nvidia-smi", "#!/bin/sh\nexit 15")
    else:
        user.env["PATH"] = user.env["PATH"].partition(os.pathsep)[2]
    assert ("nvidia-smi failed" in start(user, "b", visible="0").stderr) == (how == "fails")
    assert "in use by a" in user.reaches("Queued", "b")["message"]
    assert "names none" in start(user, "c", visible="9").stderr
