import pytest
from fake_backend import Site, node


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A controller with two hosts. Each host has two CPUs and two named GPUs."""
    monkeypatch.setenv("PACELINE_HOME", str(tmp_path))
    site = Site(tmp_path, [node(name, 2, [f"{name}-0", f"{name}-1"]) for name in "ab"])
    yield site
    site.close()
