"""Users can edit the annotations in which the operator keeps a job's requests."""

import json

import pytest
from fuzz.mutation import TEXTS, spoil, spoil_text
from fuzz.trials import fuzz
from upgrade.releases import LAST, STORED

from paceline.api.scaling import RequestStatus, ScaleProgress
from paceline.backends.kubernetes import conventions, job_object
from paceline.lifecycle.scale_requests import plan_with_request


@pytest.fixture
def job():
    jobs = json.loads((STORED / LAST / "cluster.json").read_text())["jobs"]
    return next(each for each in jobs if each["metadata"]["name"] == "running")


@pytest.mark.parametrize("name", [conventions.VACANT, conventions.SCALING, conventions.SCALED_FROM])
def test_one_that_is_too_deep_counts_as_absent(job, name):
    job["metadata"]["annotations"].pop(name, None)
    without = job_object.read_requests(job)
    job["metadata"]["annotations"][name] = "[" * 5000
    assert job_object.read_requests(job) == without


def test_a_spoiled_one_still_leaves_a_plan(job):
    scaling = ScaleProgress("uid", RequestStatus(), "script", 0, {"worker": "0-1"}, {"worker": "1"})
    notes = job["metadata"]["annotations"] | {
        conventions.VACANT: '{"worker": "0-1,3"}',
        conventions.SCALING: json.dumps(scaling.dump()),
    }
    structured = sorted(name for name, text in notes.items() if text.startswith("{"))

    def trial(rng):
        text = notes[name := rng.choice(structured)]
        if rng.random() < 0.5:
            text = json.dumps(spoil(rng, json.loads(text)))
        else:
            text = spoil_text(rng, text, TEXTS)
        edited = job | {"metadata": job["metadata"] | {"annotations": notes | {name: text}}}
        plan = plan_with_request(
            job_object.cluster_plan(job_object.read_job(job), job_object.read_requests(edited)), []
        )
        assert 1 <= plan.roles["worker"].desired <= 2

    fuzz(300, trial)
