"""AIMaster manifests, with real processes. `test_monitor_policy` has the finer points."""

import json
import socket

import pytest
from foreign_jobs import aimaster, kubeflow, replica

from harness import ACTOR, HANG_SECONDS, until

RESTART = "kubedl.io/immediately-start-worker"
LISTEN = "import socket; server = socket.create_server(('', {}))"
CALL = """import socket
host, port = env["DEEPRECMASTER_ADDR"].split(":")
while True:
    try:
        socket.create_connection((host, int(port))).close()
        break
    except OSError:
        time.sleep(0.1)
"""


def shown(user):
    return json.loads(user("get", "job", "-o", "json").stdout)


def test_an_aimaster_starts_first_is_reached_and_outlives_every_restart(user):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    container = {
        "args": ["--execution-mode sync --enable-job-restart=true"],
        "ports": [{"name": "tfjob-port", "containerPort": port}],
    }
    roles = {
        "AIMaster": replica(1, [*ACTOR, LISTEN.format(port)], container),
        "Worker": replica(1, [*ACTOR, CALL], restartPolicy="Never"),
    }
    job = kubeflow("TFJob", roles) | {"apiVersion": "training.pai.ai/v1alpha1"}

    def started(role):
        return [event for event in user.events() if event["env"]["PACELINE_ROLE"] == role]

    user.apply(job)
    (worker,) = until(lambda: started("worker"), user.status)
    (helper,) = started("aimaster")
    user.tell(worker, "sys.exit(1)")
    user.reaches("Running", round=2)
    job["metadata"]["annotations"] = {RESTART: "true"}
    assert "restarted" in user.apply(job).stdout
    status = user.reaches("Running", round=3)
    assert (status["counts"]["failures"], status["incident"]["reason"]) == (1, "RestartRequested")
    assert started("aimaster") == [helper] and user.host.alive(helper["pid"])
    view = shown(user)
    assert view["metadata"]["annotations"][RESTART] == "false"
    assert view["status"]["aimaster"] == {"aimasterPodPhase": "Running", "serviceReady": True}
    user.tell(until(lambda: started("worker")[2:])[0], "sys.exit(0)")
    user.reaches("Succeeded")
    assert not user.host.alive(helper["pid"])


@pytest.mark.local
def test_silence_is_a_hang_and_logs_reach_the_shared_volume_only_if_asked(user):
    def job(name, **policy):
        mount = {"volumeMounts": [{"name": "nas", "mountPath": "/mnt/nas"}]}
        volumes = {"volumes": [{"name": "nas", "persistentVolumeClaim": {"claimName": "nas"}}]}
        roles = {
            "Worker": replica(1, ["sh", "-c", f"echo {name} spoke; sleep 600"], mount, volumes)
        }
        return aimaster(
            {"logHangIntervalInSeconds": HANG_SECONDS} | policy, roles, {"name": name}, image="a"
        )

    (nas := user.folder / "nas").mkdir()
    watched = job("watched", enableLogHangDetection=True, enableLogDirectToNas=True)
    done = user.apply(job("idle"), watched, flags=["--mount", f"/mnt/nas={nas}"])
    assert "is skipped: it has no command" in done.stderr
    user.reaches("Running", "idle")
    assert user.reaches("Failed", "watched")["incident"]["reason"] == "Hang"
    assert [log.read_text() for log in nas.glob("logs/**/*.log") if "rank" in log.name] == [
        "watched spoke\n"
    ]
    assert user.status("idle")["phase"] == "Running"


@pytest.mark.local
def test_async_restarts_one_replica_and_a_late_finisher_is_a_hang(user):
    roles = {"Chief": replica(1, ACTOR), "PS": replica(1, ACTOR), "Worker": replica(1, ACTOR)}
    late = {"enablePodCompletedDetection": True, "podCompletedIntervalInSeconds": 1}
    sleeper = replica(2, ["sh", "-c", "sleep $((600 * PACELINE_INDEX))"])
    user.apply(
        aimaster({"executionMode": "Async"}, roles),
        aimaster(late, {"Worker": sleeper}, {"name": "late"}),
    )
    before = {actor["env"]["PACELINE_ROLE"]: actor for actor in user.ranks(1, 3)}
    user.tell(before["ps"], "sys.exit(1)")
    (again,) = until(lambda: user.events()[3:])
    assert again["env"]["TF_CONFIG"] == before["ps"]["env"]["TF_CONFIG"]
    assert user.host.alive(before["chief"]["pid"]) and user.host.alive(before["worker"]["pid"])
    assert user.reaches("Running", round=1)["counts"]["failures"] == 1
    assert "worker-1" in user.reaches("Failed", "late", reason="PermanentError")["message"]
