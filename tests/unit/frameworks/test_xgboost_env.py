from harness import manifest
from paceline.api.manifest import Job
from paceline.frameworks import role_policy_of, xgboost
from paceline.frameworks.contract import POD_TRAITS, Peer, ReplicaContext

PEERS = [Peer("master", 0, "10.0.0.1", 0), *(Peer("worker", i, f"10.0.1.{i}", 0) for i in (0, 1))]


def job_of(**spec):
    document = manifest(framework="xgboost", spec=spec)
    document["spec"]["roles"]["master"] = document["spec"]["roles"]["worker"]
    return Job.model_validate(document)


def variables(peers, port=40000):
    context = ReplicaContext(
        job_of(), "uid", "master", 0, 1, "10.0.0.1", port, {}, POD_TRAITS, peers=peers
    )
    return xgboost.build_env(context)["variables"]


def test_only_a_job_with_workers_lists_them():
    assert variables(PEERS)["WORKER_ADDRS"] == "10.0.1.0,10.0.1.1"
    assert not {"WORKER_ADDRS", "WORKER_PORT"} & variables(PEERS[:1]).keys()


def test_the_workers_port_is_as_fresh_as_the_masters_and_is_not_one_that_the_system_hands_out():
    ports = {int(variables(PEERS, port)["WORKER_PORT"]) for port in (32768, 40000, 40001, 60999)}
    assert len(ports) == 4
    assert all(1024 < port < 32768 for port in ports)


def test_the_master_alone_decides_success_only_on_request():
    def awaited(job):
        return [role_policy_of(job, role).must_succeed for role in ("master", "worker")]

    assert awaited(job_of()) == ["all", "all"]
    assert awaited(job_of(successPolicy="Leader")) == ["first", "none"]
