import pytest

from harness import manifest
from paceline.api.manifest import Job
from paceline.frameworks import jax
from paceline.frameworks.contract import POD_TRAITS, ReplicaContext, RuntimeTraits


def framework_env(host="10.0.0.1", runtime=POD_TRAITS, user_env=None, **role):
    job = Job.model_validate(manifest(framework="jax", **role))
    return jax.build_env(
        ReplicaContext(job, "uid", "worker", 0, 1, host, 7, user_env or {}, runtime)
    )


@pytest.mark.parametrize(("host", "address"), [("10.0.0.1", "10.0.0.1"), ("fd00::1", "[fd00::1]")])
def test_the_coordinators_address_and_port_can_be_joined_with_a_colon(host, address):
    variables = framework_env(host)["variables"]
    assert (variables["COORDINATOR_ADDRESS"], variables["COORDINATOR_PORT"]) == (address, "7")
    assert variables["JAX_COORDINATOR_ADDRESS"] == f"{address}:7"


def test_only_locally_is_the_coordinator_kept_to_one_address():
    assert "JAX_COORDINATOR_BIND_ADDRESS" not in framework_env()["variables"]
    assert (
        framework_env("127.0.0.1", RuntimeTraits(loopback="lo"))["variables"][
            "JAX_COORDINATOR_BIND_ADDRESS"
        ]
        == "127.0.0.1:7"
    )


@pytest.mark.parametrize(
    ("options", "devices"),
    [
        ({"resources": {"nvidia.com/gpu": 3}}, "0,1,2"),
        ({"user_env": {"CUDA_VISIBLE_DEVICES": "4,6"}}, "0,1"),
        ({"resources": {"nvidia.com/gpu": 2}, "processes": 2}, None),
        ({}, None),
    ],
)
def test_a_replicas_only_rank_gets_all_of_its_gpus(options, devices):
    assert framework_env(**options)["defaults"].get("JAX_LOCAL_DEVICE_IDS") == devices


@pytest.mark.parametrize(
    ("options", "directory"),
    [
        ({}, "{scratch}/jax-cache"),
        ({"maxReplicas": 2}, None),
        (
            {"replicas": 2, "runtime": RuntimeTraits(job_directory="/j/{}".format)},
            "/j/uid/jax-cache",
        ),
    ],
)
def test_the_compilation_cache_is_on_only_where_all_ranks_share_it(options, directory):
    assert framework_env(**options)["defaults"].get("JAX_COMPILATION_CACHE_DIR") == directory
