"""Two rounds never write at once. The test's folder is storage that no cut takes away."""

import itertools

import pytest
from ddp_job import Training

from cluster_harness import counts
from harness import alive, launched, manifest, note_pid, supervisor_of, until
from paceline.kube.resources import JOBS, PODS

# The writer is outside the rank's process group. On SIGTERM the rank saves, slowly.
WRITER = """
write() { echo "$PACELINE_ROUND@$PACELINE_POD_IP $1" >> "$PACELINE_JOB.log"; }
if [ "$1" ]; then while write step; do sleep 0.1; done; fi
trap 'for part in $(seq ${PARTS:-1}); do write saved; sleep 0.1; done; exit' TERM
setsid sh writer.sh steps &
NOTE
wait
""".replace("NOTE", note_pid("writer", "$!"))
WRITE = ["sh", "writer.sh"]


def on(node):
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    wish = {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": term}]
    }
    return {"affinity": {"nodeAffinity": wish}}


def writer(name, node="node-2", **role):
    return manifest(name, **{"command": WRITE, "template": {"spec": on(node)}} | role)


def lines(user, name):
    log = user.folder / f"{name}.log"
    return [line.split() for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def writers(user, name):
    return {who for who, _ in lines(user, name)}


def start(user, *jobs, node="node-2"):
    user.write("writer.sh", WRITER)
    user.apply(*jobs)
    for name in (job["metadata"]["name"] for job in jobs):
        user.reaches("Running", name)
        until(lambda name=name: lines(user, name))
        workers = [p for p in user.running_pods(name) if "-worker-" in p["metadata"]["name"]]
        assert {pod["spec"]["nodeName"] for pod in workers} == {node}


def writes_on(user, name, count=10):
    enough = len(lines(user, name)) + count
    until(lambda: len(lines(user, name)) >= enough, lambda: user.status(name))


def is_succeeded(user, name, earlier):
    until(lambda: writers(user, name) - earlier, lambda: user.status(name))
    writes_on(user, name)


def assert_no_overlap(user, name, earlier):
    is_earlier = (who in earlier for who, _ in lines(user, name))
    assert [key for key, _ in itertools.groupby(is_earlier)] == [True, False], name


def test_a_node_that_is_cut_off_stops_writing_before_its_successors_start(user, machines):
    """An elastic DDP job shrinks and grows meanwhile, so that the node is cut off only once."""
    bare = on("node-2") | {"containers": [{"name": "main", "args": WRITE}]}
    remote = ["sh", "-c", f"ssh mpi-worker-0 'cd {user.folder}; sh writer.sh'"]
    mpi = launched(remote, "mpi", template={"spec": on("node-2")})
    mpi["spec"]["roles"]["launcher"]["template"] = {"spec": on("node-1")}
    start(
        user,
        writer("pair", replicas=2),
        writer("frozen"),
        writer("alone", framework="generic", spec={"monitor": {"restartScope": "Replica"}}),
        writer("remade"),
        writer("unwrapped", command=None, template={"spec": bare}),
        mpi,
    )
    user.start("exec", "alone", "--", "env", "PACELINE_ROUND=exec", *WRITE, "steps")
    until(lambda: len(writers(user, "pair")) == len(writers(user, "alone")) == 2)
    earlier = {name: writers(user, name) for name in user.names()}
    until(lambda: len(user.events("writer")) == 7)
    training = Training(user, minReplicas=1, restartPolicy="Never")
    stranded = training.on["node-2"]["metadata"]
    cut_off = training.ranks[int(stranded["labels"]["paceline.dev/index"])]["pid"]
    doomed = [event["pid"] for event in user.events("writer")]
    assert all(map(alive, doomed))
    frozen = supervisor_of(user, "worker", name="frozen")
    frozen.suspend()
    machines("node", 2, "cut")
    user.kube.delete(JOBS, user.namespace, "remade")
    user.apply(writer("remade", "node-1"))
    for name in earlier.keys() - {"unwrapped"}:
        is_succeeded(user, name, earlier[name])
    training.goes_on(2, 1)
    assert alive(cut_off)
    assert user.status("alone")["round"] == 1
    assert "--force" in user.says("nothing can pause a container", "unwrapped")["message"]
    user("delete", "unwrapped")
    user.apply(writer("unwrapped", "node-1"))
    user.says("nothing can pause a container", "unwrapped")
    assert writers(user, "unwrapped") == earlier["unwrapped"]

    frozen.resume()
    machines("node", 2, "mend")
    is_succeeded(user, "unwrapped", earlier["unwrapped"])
    training.goes_on(3, 2)
    until(lambda: not any(map(alive, [*doomed, cut_off])))
    until(lambda: not user.kube.find(PODS, user.namespace, stranded["name"]), pause=user.pause)
    training.finishes(2, disruptions=1, resizes=1)
    for name in earlier:
        assert_no_overlap(user, name, earlier[name])
        is_new = name in ("remade", "unwrapped")
        assert user.status(name)["counts"] == counts(disruptions=0 if is_new else 1)


@pytest.mark.shares_cluster
def test_a_pod_that_is_deleted_by_force_ends_before_its_successor_starts(user, firewall):
    """The operator cannot tell its supervisor, and its SIGTERM handler would save for long."""
    start(user, writer("job", env={"PARTS": "300"}))
    earlier, (pod,) = writers(user, "job"), user.pods()
    with firewall("OUTPUT", "-d", pod["status"]["podIP"], "-j", "DROP"):
        user.kubectl("delete", "pod", pod["metadata"]["name"], "--force", "--wait=false")
        user.kube.patch(
            PODS, user.namespace, pod["metadata"]["name"], {"metadata": {"finalizers": None}}
        )
        is_succeeded(user, "job", earlier)
    assert_no_overlap(user, "job", earlier)


@pytest.mark.shares_cluster
def test_a_job_that_is_made_again_waits_for_the_last_save_of_the_deleted_one(user):
    start(user, writer("job", env={"PARTS": "60"}))
    earlier = writers(user, "job")
    user.kube.delete(JOBS, user.namespace, "job")
    user.apply(writer("job"))
    is_succeeded(user, "job", earlier)
    assert [what for _, what in lines(user, "job")].count("saved") == 60
    assert_no_overlap(user, "job", earlier)


def test_a_cut_that_takes_the_leader_along(user, leader_on_node_2, machines):
    """To the standby, a cut looks the same as a node that is powered off."""
    start(user, writer("saver"))
    earlier = writers(user, "saver")
    training = Training(user, minReplicas=1, restartPolicy="Never")
    machines("node", 2, "cut")
    training.goes_on(2, 1)
    assert " Ready " in user.kubectl("get", "node", "node-2")  # Kubernetes has not noticed yet.
    assert user.kube.get(PODS, user.namespace, training.on["node-1"]["metadata"]["name"])
    is_succeeded(user, "saver", earlier)
    training.finishes(1, disruptions=1)
    machines("node", 2, "mend")
    until(lambda: len(user.pods("saver")) == 1, pause=user.pause)
    assert_no_overlap(user, "saver", earlier)
