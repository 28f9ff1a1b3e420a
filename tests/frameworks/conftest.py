import pytest


@pytest.fixture
def user(user):
    # The test cluster's pods share their cores, and OpenMP's idle threads spin.
    user.pod_env["OMP_NUM_THREADS"] = "1"
    return user
