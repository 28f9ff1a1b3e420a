"""Which values of spec.keepState are accepted."""

import pytest

from paceline.api.manifest import Job
from paceline.api.model import load
from paceline.client.kubernetes.target import check_for_cluster
from paceline.errors import FieldError
from paceline.frameworks import apply_defaults

CLAIM, EMPTY = {"persistentVolumeClaim": {"claimName": "runs"}}, {"emptyDir": {}}


def job(directory, mounts=(), framework="pytorch", **role):
    named = [(f"v{at}", *each) for at, each in enumerate(mounts)]
    main = {"name": "main", "volumeMounts": [{"name": n, "mountPath": p} for n, p, _ in named]}
    pod = {"containers": [main], "volumes": [{"name": n, **source} for n, _, source in named]}
    roles = {"worker": {"command": ["python"], "image": "a", "template": {"spec": pod}, **role}}
    spec = {"framework": framework, "roles": roles, "keepState": directory}
    head = {"apiVersion": "paceline.dev/v1", "kind": "PacelineJob", "metadata": {"name": "job"}}
    return load(Job, {**head, "spec": spec})


@pytest.mark.parametrize(
    ("directory", "framework", "words"),
    [
        ("s3://bucket/run", "pytorch", "mount a remote storage"),
        ("", "pytorch", "the path of a directory"),
        ("kept", "tensorflow", "only for the framework pytorch"),
    ],
)
def test_a_value_that_cannot_work_is_refused(directory, framework, words):
    with pytest.raises(FieldError, match=words):
        apply_defaults(job(directory, framework=framework))


@pytest.mark.parametrize(
    ("directory", "working_dir", "is_kept"),
    [
        ("/runs/a", None, True),
        ("/runs2/a", None, False),
        ("/runs/scratch/a", None, False),
        ("a", "/runs", True),
        ("../a", "/runs", False),
        ("a", None, True),  # only the image knows its working directory
    ],
)
def test_a_cluster_refuses_a_directory_that_is_lost_with_a_pod(directory, working_dir, is_kept):
    given = job(directory, [("/runs", CLAIM), ("/runs/scratch", EMPTY)], workingDir=working_dir)
    if is_kept:
        assert check_for_cluster(given) == []
    else:
        with pytest.raises(FieldError, match="would be lost with a pod"):
            check_for_cluster(given)


def test_a_relative_directory_is_lost_in_the_copy_of_the_workdir_or_without_a_volume():
    for given, has_workdir in [(job("a"), False), (job("a", [("/runs", CLAIM)]), True)]:
        with pytest.raises(FieldError, match="would be lost with a pod"):
            check_for_cluster(given, has_workdir=has_workdir)
