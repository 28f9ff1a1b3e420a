"""Jobs while the operator is dead, frozen or cut off, or the API server is away."""

import contextlib
import os
import signal
import time

import psutil

from cluster_harness import SYSTEM, counts
from harness import alive, manifest, until
from paceline.kube.resources import PODS, SECRETS

ON_NODE_1 = {"spec": {"nodeSelector": {"kubernetes.io/hostname": "node-1"}}}
ON_NODE_2 = {"spec": {"nodeSelector": {"kubernetes.io/hostname": "node-2"}}}


def log_of(user, name="job"):
    return user.kubectl("logs", user.running_pods(name)[0]["metadata"]["name"])


def undisturbed(user, ranks):
    """And back in the operator's hands, as one more failure shows."""
    assert "pausing" not in log_of(user)
    assert user.reaches("Running", reason="Running", round=1)["counts"] == counts()
    assert all(alive(rank["pid"]) for rank in ranks)
    os.kill(ranks[0]["pid"], signal.SIGKILL)
    user.ranks(2, len(ranks))
    assert user.finish()["counts"] == counts(failures=1)


@contextlib.contextmanager
def frozen(processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def test_a_result_is_stored_before_its_pod_can_vanish(user, machines):
    user.apply(manifest())
    (rank,) = user.ranks(1, 1)
    leader = user.leader_process()
    with frozen(user.operator_processes()):
        user.tell(rank, "sys.exit(0)")
        until(lambda: not alive(rank["pid"]))
        user.kube.delete(PODS, user.namespace, user.pod(0)["metadata"]["name"])
        until(lambda: user.pod(0)["status"]["phase"] == "Succeeded", pause=user.pause)
        leader.kill()  # with all that its sockets hold
    assert user.reaches("Succeeded")["counts"] == counts()
    assert len(user.events()) == 1


def test_a_frozen_leader_is_replaced_and_the_budget_survives(user, machines):
    stays = {
        "monitor": {"nodeFailureLimit": 9}
    }  # a move to the other node would prolong the freeze
    user.apply(manifest(restartPolicy="ExitCode", policy={"backoffLimit": 2}, spec=stays))
    user.tell(user.ranks(1, 1)[0], "os._exit(137)")
    (rank,) = user.ranks(2, 1)
    leader, name = user.leader_process(), user.leader()["metadata"]["name"]
    began = time.monotonic()
    with frozen([leader]):
        user.tell(rank, "os._exit(137)")
        (rank,) = user.ranks(3, 1)
    is_overdue = time.monotonic() - began > 20  # for its liveness probe, so the kubelet may end it

    def has_stood_down():
        said = user.kubectl("-n", SYSTEM, "logs", name)
        return "no longer the leader" in said or (is_overdue and not leader.is_running())

    until(has_stood_down, pause=0.5)
    user.tell(rank, "os._exit(137)")
    assert user.reaches("Failed")["counts"] == counts(failures=3)
    assert len(user.events()) == 3


def test_a_leader_that_is_standing_down_can_still_be_stopped(user, machines):
    leader, name = user.leader_process(), user.leader()["metadata"]["name"]

    def handles_sigterm():
        with open(f"/proc/{leader.pid}/status") as status:
            (caught,) = (line.split()[1] for line in status if line.startswith("SigCgt"))
        return int(caught, 16) >> (signal.SIGTERM - 1) & 1

    with frozen([leader]):
        until(lambda: user.leader()["metadata"]["name"] != name, pause=user.pause)
    with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):  # the kubelet was sooner
        until(lambda: not handles_sigterm())
        leader.terminate()
    until(lambda: not leader.is_running())


def test_the_operators_own_node_cut_off_is_not_taken_for_dead_nodes(user, machines):
    user.apply(manifest(replicas=2, template=ON_NODE_2))
    ranks = user.ranks(1, 2)
    user.reaches("Running")
    assert "cannot reach" not in log_of(user)
    user.apply(manifest("beside", template=ON_NODE_1))
    (beside,) = user.ranks(1, 1, "beside")
    user.reaches("Running", "beside")
    machines("node", 1, "cut")
    until(lambda: "cannot reach the operator" in log_of(user), pause=0.5)
    # It cannot know that no standby has taken over, so it pauses until the operator is back.
    until(lambda: psutil.Process(beside["pid"]).status() == psutil.STATUS_STOPPED)
    machines("node", 1, "mend")
    status = user.finish("beside")
    assert (status["round"], status["counts"]) == (1, counts())
    until(lambda: "can be reached again" in log_of(user), pause=0.5)
    undisturbed(user, ranks)


def test_a_leader_that_reaches_only_the_api_server_fences_nobody_and_both_sides_say_so(
    user, machines, firewall
):
    user.apply(manifest(replicas=2, template=ON_NODE_2))
    ranks = user.ranks(1, 2)
    user.reaches("Running")
    # Its own kubelet must still reach it, or would replace it for a failed liveness probe.
    pods = user.running_pods()
    there = ",".join({pod["status"][ip] for pod in pods for ip in ("hostIP", "podIP")})
    with (
        firewall("OUTPUT", "-d", there, "-j", "DROP"),
        firewall("INPUT", "-p", "tcp", "--dport", "8443", "-j", "DROP"),
    ):
        user.apply(manifest("late", template=ON_NODE_2))
        for name, phase in [("job", "Running"), ("late", "Starting")]:
            status = user.says("its supervisor cannot reach the operator", name)
            assert (status["phase"], status["counts"]) == (phase, counts())
            until(lambda name=name: "cannot reach the operator" in log_of(user, name), pause=0.5)
    user.reaches("Running", "late")
    undisturbed(user, ranks)


def test_the_api_server_restarts(user, machines):
    user.apply(manifest(replicas=2))
    ranks = user.ranks(1, 2)
    user.reaches("Running")
    machines("api", "stop")
    # The rank keeps the time. This outlasts the operator's Lease, and then that of the ranks.
    user.tell(ranks[0], "time.sleep(14); note('awake')")
    until(lambda: user.events("awake"))
    machines("api", "start")
    undisturbed(user, ranks)
    user.run(manifest("next", command=["true"]))


def test_a_new_authority_reaches_running_pods(user, machines):
    user.apply(manifest(replicas=2))
    ranks = user.ranks(1, 2)

    def trusted():
        return {pod["metadata"]["annotations"]["paceline.dev/authority"] for pod in user.pods()}

    old = trusted()
    user.kube.delete(SECRETS, SYSTEM, "paceline-authority")
    until(lambda: not trusted() & old, pause=user.pause)
    # Connections that are open need no certificate, so end them, as an upgrade does.
    user.kubectl("-n", SYSTEM, "rollout", "restart", "deployment/paceline")
    user.kubectl("-n", SYSTEM, "rollout", "status", "deployment/paceline", "--timeout=90s")
    undisturbed(user, ranks)
