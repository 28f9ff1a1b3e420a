"""What a set of files may hold besides jobs, and real files where there are any."""

import pytest
from foreign_jobs import kubeflow, read, replica

from harness import PUBLISHED, ROOT
from paceline import formats
from paceline.api.documents import read_documents, to_yaml
from paceline.client.manifests.reading import read_files
from paceline.errors import InputError
from paceline.formats import read_bundle
from paceline.formats.bundle import missing_references

KUEUE = "kueue.x-k8s.io/v1beta2"
JOB = kubeflow("JAXJob", {"Worker": replica()})
# A folder of other people's manifests, which are not ours to ship.


def named(version, kind):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": "other"}}


def test_a_list_from_a_server_holds_jobs_and_companions():
    stored = {"uid": "1", "resourceVersion": "2", "managedFields": [], "name": "job"}
    items = [JOB | {"metadata": stored, "status": {"conditions": []}}, named("batch/v1", "Job")]
    bundle = read({"apiVersion": "kubeflow.org/v1", "kind": "JAXJobList", "items": items})
    assert (len(bundle.jobs), len(bundle.companions), bundle.warnings) == (1, 1, [])


@pytest.mark.parametrize(
    ("other", "said"),
    [
        (named("ray.io/v1", "RayJob"), "RayJob (ray.io/v1) is not supported; write a PacelineJob"),
        (named("kubeflow.org/v1", "PyTorhJob"), "did you mean PyTorchJob?"),
        (named("kubeflow.org/v1", "pytorchjob"), "did you mean PyTorchJob?"),
        (named("kueue.x-k8s.io/v1beta2", "Topology"), "apply this object with kubectl"),
        (named("kustomize.config.k8s.io/v1beta1", "Kustomization"), "pipe `kubectl kustomize"),
        (named("v1", "Service") | {"metadata": {}}, "metadata.name: this field is required"),
    ],
)
def test_a_kind_that_is_no_companion_is_refused_by_name(other, said):
    with pytest.raises(InputError) as refusal:
        read(JOB, other)
    assert said in str(refusal.value)


def test_empty_metadata_is_unset_and_finalizers_are_left_behind():
    protected = {"finalizers": ["training.pai.io/job-protector"]}
    bundle = read(JOB | {"metadata": {"name": "job", "namespace": "", **protected}})
    assert bundle.jobs[0][0] == read(JOB).jobs[0][0]
    (warning,) = bundle.warnings
    assert "metadata.finalizers: changes nothing: a job has none" in warning


def test_what_is_referred_to_and_not_in_the_file_is_named():
    def said(*documents):
        return [
            each.split(": ", 2)[2].partition(" is not")[0]
            for each in missing_references(read(*documents))
        ]

    labels = {f"kueue.x-k8s.io/{key}": "other" for key in ("queue-name", "priority-class")}
    job = kubeflow("JAXJob", {"Worker": replica()}, metadata={"labels": labels})
    local = named(KUEUE, "LocalQueue") | {"spec": {"clusterQueue": "big"}}
    big = named(KUEUE, "ClusterQueue") | {"metadata": {"name": "big"}, "spec": {}}
    urgent = named(KUEUE, "WorkloadPriorityClass") | {"value": 5}
    assert said(job) == ["the queue other", "the class other"]
    assert said(job, local, urgent) == ["the queue big"]
    assert said(job, local, urgent, big) == []


def test_a_folders_manifests_are_found_in_any_letter_case(tmp_path):
    (tmp_path / "JOB.YAML").write_text(to_yaml(JOB))
    (tmp_path / "notes.txt").write_text("not: [a manifest")
    bundle = read_files([str(tmp_path)], command=None, image=None, placeholders=(), task_type=None)
    assert [job.name for job, _ in bundle.jobs] == ["job"]


def test_an_error_names_its_line_in_any_letter_case():
    text = "apiVersion: kubeflow.org/v1\nkind: TFJob\nSpec:\n  TFReplicaSpecs:\n    ps:\n"
    with pytest.raises(InputError, match=r"^f:6: spec\.tfReplicaSpecs\.ps\.replicas: must be at"):
        read_bundle(read_documents("f", f"{text}      Replicas: -1\n".encode()))


@pytest.mark.parametrize(
    "folder",
    [ROOT / "examples", pytest.param(PUBLISHED / "manifests", marks=pytest.mark.extra)],
    ids=["examples", "published"],
)
def test_every_file_converts_or_is_refused_for_its_kind(folder):
    if not folder.is_dir():
        pytest.skip(f"needs {folder}")
    jobs = 0
    for path in folder.rglob("*.yaml"):
        try:
            jobs += len(read_bundle(read_documents(path.name, path.read_bytes())).jobs)
        except InputError as error:
            for line in str(error).splitlines():
                assert line.split(": ")[1] in ("kind", "apiVersion"), line
    assert jobs


@pytest.mark.parametrize(("version", "kind"), formats._READERS)
def test_every_kind_has_a_reader_that_says_what_is_wrong(version, kind):
    with pytest.raises(InputError, match=r"^job\.yaml:\d+: metadata: must be a mapping"):
        read({"apiVersion": version, "kind": kind, "metadata": []})
