"""A local job is on one machine: it joins no others, and listens to none."""

import pytest

from harness import ACTOR, manifest

SCRIPT = ACTOR[1]
NODE = "--nnodes 2 --master-addr 10.0.0.1 --node-rank"


def test_no_machines_command_trains(user):
    step = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    for said in (
        user("run", *NODE.split(), 0, SCRIPT, code=2),
        user("run", SCRIPT, env={"PET_NNODES": "2", "PET_NODE_RANK": "1"}, code=2),
        user("run", SCRIPT, env=step, code=2),
        user.run(manifest(), env=step, code=2),
        user.run(manifest(command=["torchrun", *NODE.split(), "0", SCRIPT]), code=2),
    ):
        assert "Paceline does not join several machines" in said.stderr
    assert (user.names(), user.events()) == ([], [])


@pytest.mark.parametrize(
    "call",
    [
        f"torchrun {NODE} 0",
        f"python -m torch.distributed.run {NODE} 1",
        "SLURM_STEP_NUM_NODES=2 torchrun",
    ],
)
def test_a_refused_call_fails_the_job_whatever_its_shell_does_next(user, call):
    user.write("run.sh", f"{call} {SCRIPT}\ntouch done\n")
    said = user.run(manifest(command=["sh", "run.sh"]), code=2)
    assert "Paceline does not join several machines" in said.stderr
    assert not user.events()
    assert not (user.folder / "done").exists()


def test_replicas_may_be_the_nodes_of_a_call(user):
    line = f"torchrun {NODE} $RANK {SCRIPT}"
    user.apply(manifest(command=["sh", "-c", line], replicas=2))
    assert [rank["env"]["WORLD_SIZE"] for rank in user.ranks(1, 2)] == ["2", "2"]


SPAWNS = """
import os, socket, psutil, torch, torch.distributed as dist, torch.multiprocessing as mp

def train(rank, size):
    dist.init_process_group("gloo", rank=rank, world_size=size)
    dist.all_reduce(total := torch.ones(1))
    own = psutil.Process().net_connections()
    addresses = {each.laddr.ip for each in own if each.status == "LISTEN"}
    print(int(total), *addresses, file=open("seen", "a"))
    dist.destroy_process_group()

if __name__ == "__main__":
    train(0, 1)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.update(MASTER_ADDR=socket.gethostname(), MASTER_PORT=str(port))
    mp.start_processes(train, (2,), nprocs=2, start_method="fork")
"""


def test_a_store_that_a_rank_serves_listens_on_loopback(user):
    """Behind a shell: at the round's port, and at an address and port of the script's own."""
    user.write("train.py", SPAWNS)
    user.write("run.sh", "export PYTHONPATH=.\npython train.py\n")
    user.run(manifest(command=["sh", "run.sh"]))
    seen = (user.folder / "seen").read_text().splitlines()
    assert seen == ["1 127.0.0.1", "2 127.0.0.1", "2 127.0.0.1"]


SERVES = """
import os, socket, threading

def serve(port):
    with socket.create_server(("", port)) as server:
        device = server.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16).rstrip(b"\\0")
        socket.create_connection(("127.0.0.1", server.getsockname()[1])).close()
    print(device.decode() or "everywhere", file=open("seen", "a"))

thread = threading.Thread(target=serve, args=(int(os.environ["MASTER_PORT"]),))
thread.start()
thread.join()
serve(0)
"""


@pytest.mark.parametrize(("opted_out", "expected"), [("", "lo"), ("1", "everywhere")])
def test_another_frameworks_server_is_on_loopback_as_soon_as_it_listens(user, opted_out, expected):
    """A server on a port of the script's own is left alone."""
    user.write("train.py", SERVES)
    job = manifest(framework="xgboost", command=["python", "train.py"])
    user.run(job, env={"PACELINE_OPEN_SERVERS": opted_out})
    assert (user.folder / "seen").read_text().split() == [expected, "everywhere"]
