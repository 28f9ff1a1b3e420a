"""What the operator makes of pods and jobs that others have written to."""

from paceline.backends.kubernetes import conventions, job_object
from paceline.backends.kubernetes.replicas import pod_spec
from paceline.backends.kubernetes.replicas.pod_info import read_pod

JOB = {
    "metadata": {"name": "job", "namespace": "default", "uid": "u"},
    "spec": {"roles": {"worker": {"image": "i", "command": ["true"]}}},
}
RUNNING = {"phase": "Running", "containerStatuses": [{"name": "main", "state": {"running": {}}}]}


def pod(status, spec=(), notes=()):
    site = pod_spec.Installation("", "image", ["host"], 1)
    draft = pod_spec.PodBuilder(
        job_object.read_job(JOB), job_object.Owner.of(JOB), ("worker", 0), 1, site, "", ()
    )
    made = draft.supervised("", "")
    made["metadata"]["uid"], made["spec"]["nodeName"] = "p", "node-1"
    made["spec"].update(spec)
    made["metadata"]["annotations"].update(notes)
    return read_pod(made | {"status": status})


def test_an_annotation_that_lists_indexes_without_end_counts_as_absent():
    def vacant(runs):
        notes = {"annotations": {conventions.VACANT: f'{{"worker": "{runs}"}}'}}
        return job_object.read_requests(JOB | {"metadata": JOB["metadata"] | notes}).vacant

    assert vacant("1,3-4") == {"worker": "1,3-4"}
    assert vacant(",".join(["0-99999"] * 100)) == {}
