"""Scale requests against the real lifecycle, with simulated supervisors.

The job is stored as on a cluster, where its status, its sizes and each request's status are
separate writes. The controller keeps nothing in memory, and may crash after any of them.
"""

import json
from dataclasses import replace

import pytest

from harness import manifest, scale_request
from paceline.api.scaling import RequestStatus, ScaleRequest, StoredScaleRequest
from paceline.api.status import Grant, Phase, Status, from_ranges
from paceline.api.submission import Requests
from paceline.backends.kubernetes import conventions, job_object
from paceline.frameworks import plan_of
from paceline.lifecycle import decide, scale_requests
from paceline.lifecycle.inputs import Gone, Replica
from paceline.lifecycle.replica_actions import Create, Dismiss, Forget
from paceline.lifecycle.rounds.directives import directives
from paceline.protocol.messages import Exit, HookResult, Report


class Crash(Exception):
    pass


class Simulation:
    def __init__(self, replicas=2, crashes=(), **spec):
        sizes = {"replicas": replicas, "minReplicas": 1, "maxReplicas": 4}
        self.obj = manifest(framework="generic", image="i", spec=spec, **sizes)
        self.obj["metadata"] |= {"namespace": "default", "resourceVersion": "1", "annotations": {}}
        self.status, self.queue, self.replicas = Status(), [], {}
        self.now, self.writes, self.crashes = 1000.0, 0, crashes
        self.sizes, self.rounds, self.scripts = [replicas], {}, {}
        self.stuck = set()  # indexes that never get ready

    def file(self, name, **spec):
        request = ScaleRequest.model_validate(scale_request(name, **spec))
        self.queue.append(
            StoredScaleRequest(name, self.now, request, scale_requests.pending(self.now))
        )

    def __getitem__(self, name):
        return next(filed.status for filed in self.queue if filed.uid == name)

    def written(self):
        self.writes += 1
        if self.writes in self.crashes:
            raise Crash

    def run(self, until=None):
        self.job = job_object.read_job(self.obj)
        for _ in range(300):
            if until() if until else all(filed.status.final for filed in self.queue):
                return self
            self.now += 1
            try:
                self.control()
            except Crash:
                continue
        raise AssertionError((self.status, self.queue))

    def control(self):
        job, seen = self.job, list(self.replicas.values())
        plan = scale_requests.plan_with_request(
            plan_of(job, job_object.read_requests(self.obj)), self.queue
        )
        grant = Grant() if plan.policy.suspend else Grant.of(plan.roles, plan.desired)
        decision = decide(plan, self.status, grant, seen, self.now)
        if decision.status != self.status:
            self.status = Status.load(decision.status.dump())
            self.written()
        self.act(plan, decision.actions, seen)
        requests, _ = scale_requests.advance(job, plan, self.status, seen, self.queue, self.now)
        if requests != plan.requests:
            self.patch(job_object.scaling_patch(self.obj, requests))
            self.written()
        progress = job_object.read_requests(self.obj).scaling
        for at, filed in enumerate(self.queue):
            status = scale_requests.status_of(filed, self.queue, self.status, progress, self.now)
            if status != filed.status:
                self.queue[at] = replace(filed, status=RequestStatus.load(status.dump()))
                self.written()
        assert sum(filed.status.phase == "Scaling" for filed in self.queue) <= 1

    def patch(self, patch):
        notes = self.obj["metadata"]["annotations"] | patch["metadata"]["annotations"]
        self.obj["metadata"]["annotations"] = {k: v for k, v in notes.items() if v is not None}
        self.obj["spec"] |= patch["spec"]
        if (size := conventions.sizes(self.obj)["worker"]) != self.sizes[-1]:
            self.sizes.append(size)

    def act(self, plan, actions, seen):
        for slot, directive in directives(plan, self.status, seen).items():
            report = replace(self.replicas[slot].report, ready=slot[1] not in self.stuck)
            if directive.verb != "prepare":
                state = "running" if directive.verb == "run" else "stopped"
                report = replace(report, round=directive.round, state=state)
                self.rounds.setdefault(directive.round, set()).add(slot[1])
            first = directive.verb == "run" and slot == min(self.status.group.present)
            if first and (errand := plan.hook) and errand["env"]["CODES"] != "silent":
                self.scripts[errand["id"]] = errand["line"]
                code = json.loads(errand["env"]["CODES"])[int(errand["id"][-1]) - 1]
                report = replace(report, errand=HookResult(errand["id"], code))
            self.replicas[slot] = replace(self.replicas[slot], report=report)
        for action in actions:
            if isinstance(action, Create):
                self.replicas[action.slot] = Replica(*action.slot, action.incarnation, Report())
            elif isinstance(action, Dismiss):
                gone = Gone(Exit(None, 0, self.now))
                self.replicas[action.slot] = replace(
                    self.replicas[action.slot], dismissed=True, gone=gone
                )
            elif isinstance(action, Forget):
                del self.replicas[action.slot]


def script(*codes):
    return {"script": "note", "env": {"CODES": json.dumps(codes)}, "backoffLimit": len(codes) - 1}


@pytest.mark.parametrize(
    ("requests", "reasons", "sizes", "rounds", "scripts"),
    [
        (
            [{"add": 1, **script(1, 0)}, {"add": 2}],
            ["Resized", "OutOfRange"],
            [2, 3],
            [{0, 1}, {0, 1, 2}],
            {"0.1": "note job-worker-2:1", "0.2": "note job-worker-2:1"},
        ),
        (
            [{"add": 2, "timeoutSeconds": 3}, {"add": 1}],
            ["TimedOut", "Resized"],
            [2, 3],
            [{0, 1}, {0, 1, 2}],
            {},
        ),
        (
            [
                {"remove": 1, **script(1)},
                {"removeNames": ["worker-0"], **script(0)},
                {"replicas": 1},
            ],
            ["ScriptFailed", "Resized", "Resized"],
            [2, 1],
            [{0, 1}, {1}],
            {"0.1": "note job-worker-1:1", "1.1": "note job-worker-0:1"},
        ),
    ],
)
def test_a_crash_after_any_write_changes_nothing(requests, reasons, sizes, rounds, scripts):
    def check(crashes):
        job = Simulation(crashes=crashes)
        job.stuck = {3}
        for number, spec in enumerate(requests):
            job.file(str(number), **spec)
        assert [filed.status.reason for filed in job.run().queue] == reasons, crashes
        assert (job.sizes, list(job.rounds.values()), job.scripts) == (sizes, rounds, scripts)
        return job.writes

    writes = check(crashes=())
    assert writes > 20
    for at in range(1, writes + 1):
        check([at])
    check(range(1, 10**6, 3))


def resize_by_hand(job):
    job.patch(conventions.scale_patch(job.obj, {"worker": 1}))


def lower_the_maximum(job):
    job.obj["spec"]["roles"]["worker"]["maxReplicas"] = 2


def autoscale(job):
    lower_the_maximum(job)
    job.obj["spec"]["autoscale"] = True


def annotate(name, text):
    return lambda job: job.obj["metadata"]["annotations"].update({name: text})


@pytest.mark.parametrize(
    ("meddle", "reason", "sizes"),
    [
        (resize_by_hand, "Superseded", [2, 1]),
        (lower_the_maximum, "OutOfRange", [2]),
        (autoscale, "Autoscaled", [2]),
        (annotate(conventions.STOP, "now"), "JobEnded", [2]),
        (annotate(conventions.SCALING, '{"version": 2}'), "Interrupted", [2]),
        (lambda job: None, "TimedOut", [2]),
    ],
)
def test_a_request_gives_way_to_what_happens_while_its_script_runs(meddle, reason, sizes):
    job = Simulation()
    job.file("out", add=1, script="note", env={"CODES": "silent"})
    meddle(job.run(lambda: job["out"].reason == "RunningScript"))
    job.run().run(lambda: ("worker", 2) not in job.replicas or job.replicas["worker", 2].gone)
    assert (job["out"].phase, job["out"].reason, job.sizes) == ("Failed", reason, sizes)
    assert all(2 not in indexes for indexes in job.rounds.values())


def test_a_request_waits_for_a_suspended_job_without_spending_its_time():
    job = Simulation(runPolicy={"suspend": True})
    job.file("out", add=1, timeoutSeconds=10)
    job.run(lambda: job.now > 1100)
    assert (job.status.phase, job["out"].reason) == (Phase.SUSPENDED, "WaitingForJob")
    job.obj["spec"]["runPolicy"] = {}
    assert (job.run()["out"].phase, job.sizes) == ("Succeeded", [2, 3])


def test_newcomers_follow_the_highest_index_until_only_holes_are_left():
    job = Simulation(replicas=3)
    job.file("hole", removeNames=["job-worker-1-7", "job-worker-0-abc234", "other-worker-2"])
    for name in "abc":
        job.file(name, add=1)
    job.run()
    assert [job[name].added for name in "abc"] == [(f"job-worker-{i}",) for i in (3, 0, 1)]
    assert from_ranges(job.status.group.members) == {("worker", index) for index in range(4)}


def test_a_change_of_the_maximum_moves_no_replica():
    job = Simulation()
    job.file("hole", removeNames=["worker-0"])
    job.file("grow", add=1)
    later = job.run().now + 20
    job.obj["spec"]["roles"]["worker"]["maxReplicas"] = 2
    job.run(until=lambda: job.now > later)
    assert from_ranges(job.status.group.members) == {("worker", 1), ("worker", 2)}


@pytest.mark.parametrize("text", ["", "[1]", '{"worker": 1}', '{"worker": "0-99999999999"}'])
def test_a_spoilt_annotation_counts_as_absent(text):
    job = Simulation()
    job.obj["metadata"]["annotations"] = {conventions.VACANT: text, conventions.SCALING: text}
    assert job_object.read_requests(job.obj) == Requests(sizes={"worker": 2})


def test_the_trainer_that_saves_the_model_cannot_be_removed():
    job = Simulation(replicas=3)
    job.obj["spec"]["framework"] = "paddle"
    job.obj["spec"]["roles"]["ps"] = {"image": "i", "command": ["python", "train.py"]}
    job.run(until=lambda: job.status.phase is Phase.RUNNING)
    job.file("first", removeNames=["worker-0"])
    job.run()
    assert job["first"].reason == "SavesTheModel"
    assert ("worker", 0) in job.status.group.present
