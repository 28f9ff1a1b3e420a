"""The operator is upgraded from the last release while its jobs run."""

import hashlib
import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest
from upgrade.releases import LAST, Release, lost

from cluster_harness import SYSTEM, counts
from harness import ACTOR, ROOT, alive, manifest

OLD_IMAGE = "localhost/paceline:last-release"
RECIPE = [
    "Containerfile",
    ".containerignore",
    "constraints.txt",
    "pyproject.toml",
    "tools/build-image",
]
PLACED = ["--node-selector", "kubernetes.io/hostname=node-1"]


def build_image(release, archive):
    """Its source on today's dependencies, which have been fetched already."""
    for name in RECIPE:
        (release.folder / name).parent.mkdir(exist_ok=True)
        text = (ROOT / name).read_text()
        (release.folder / name).write_text(text.replace("localhost/paceline:test", OLD_IMAGE))
    partial = archive.with_suffix(f".{os.getpid()}")
    subprocess.run(["bash", release.folder / "tools/build-image", partial], check=True)
    partial.replace(archive)


def load_image(release):
    """The archive is cached, because a release never changes."""
    recipe = hashlib.sha256(b"".join((ROOT / name).read_bytes() for name in RECIPE)).hexdigest()
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = Path(os.environ.get("PACELINE_IMAGE_CACHE") or caches / "paceline-image")
    archive = cache / f"release-{LAST}-{recipe[:16]}.tar"
    if not archive.exists():
        for outdated in cache.glob("release-*"):
            outdated.unlink()
        build_image(release, archive)
    subprocess.run([*shlex.split(os.environ["PACELINE_TEST_CLUSTER"]), "load", archive], check=True)


def paceline(user, *arguments, release=None):
    """For the commands that take no namespace."""
    env = user.env | ({"PYTHONPATH": str(release.package.parent)} if release else {})
    subprocess.run(["paceline", *arguments, "--context", user.context], env=env, check=True)


def install(user):
    """As tools/test-cluster does."""
    paceline(user, "install", "--image", os.environ["PACELINE_TEST_IMAGE"], "--serve=all", *PLACED)


@pytest.fixture
def old(user, tmp_path):
    load_image(release := Release(LAST, tmp_path / "release"))
    paceline(user, "uninstall")
    try:
        paceline(user, "install", "--image", OLD_IMAGE, *PLACED, release=release)
        yield release
    finally:
        install(user)


@pytest.mark.timeout(900)  # it may have to build an image
def test_jobs_are_adopted_whole_by_the_new_operator(user, old):
    jobs = [
        manifest("running", replicas=2, maxReplicas=3),
        manifest("suspended", policy={"suspend": True}),
        manifest("succeeded", command=[*ACTOR, "print('all done'); sys.exit()"]),
    ]
    old(user, "apply", "-f", user.file(jobs))
    os.kill(user.ranks(1, 2, "running")[0]["pid"], signal.SIGKILL)
    ranks = user.ranks(2, 2, "running")
    for name in user.names():
        user.reaches(name.title(), name)
    before = {name: user.job(name) for name in user.names()}
    assert user.leader()["spec"]["containers"][0]["image"] == OLD_IMAGE

    install(user)
    user.kubectl("-n", SYSTEM, "rollout", "status", "deployment/paceline", "--timeout=120s")
    user.apply(manifest("new"))
    user.reaches("Running", "new")
    assert user.leader()["spec"]["containers"][0]["image"] != OLD_IMAGE
    user.reaches("Running", "running", reason="Running")
    for name, was in before.items():
        now = user.job(name)
        kept = ("phase", "round", "counts", "roles", "startTime", "incident", "group")
        assert not lost({field: was["status"].get(field) for field in kept}, now["status"])
        assert not lost(was["spec"], now["spec"])
    assert all(alive(rank["pid"]) for rank in ranks)
    assert "all done" in user("logs", "succeeded").stdout

    os.kill(ranks[1]["pid"], signal.SIGKILL)
    supervisors = [rank["supervisor"] for rank in ranks]
    assert [rank["supervisor"] for rank in user.ranks(3, 2, "running")] == supervisors
    user("scale", "running", "--replicas", 3)  # so that both releases' supervisors share a round
    assert [rank["supervisor"] for rank in user.ranks(4, 3, "running")[:2]] == supervisors
    assert user.finish("running")["counts"] == counts(failures=2, resizes=1)
    user("resume", "suspended")
    assert user.finish("suspended")["round"] == 1
