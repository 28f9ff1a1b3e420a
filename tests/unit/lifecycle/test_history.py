"""A job's history and its report, from the real lifecycle with simulated supervisors."""

import json
from dataclasses import replace
from datetime import datetime

import pytest
from hypothesis import Phase as Stage
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule
from simulation import ANY, Simulation

from paceline.api.history import History
from paceline.api.monitor import Monitor
from paceline.api.plan import RolePlan, RolePolicy
from paceline.api.status import Counts, Incident, InPlace, format_time
from paceline.client.report import assemble
from paceline.errors import PacelineError
from paceline.protocol.progress import Confidence, RankProgress, ReplicaProgress, StepCount
from paceline.records import history
from paceline.records.progress import measure

CREATED = 990.0
GANG, ALONE = RolePolicy(), RolePolicy(restarts_alone=True, dynamic=True)


class Watched(Simulation):
    """Its ranks make a step a second, when they are told to."""

    def create(self, limit=-1, running=True, policy=GANG, **monitor):
        self.history, self.recording, self.first = None, True, {}
        self.begin({"worker": RolePlan(desired=2, least=1, policy=policy)}, limit, running=False)
        self.plan = replace(self.plan, monitor=Monitor.model_validate(monitor))
        if running:
            self.wait(5)
            self.settle()
        return self

    def reconcile(self, crash=False):
        decision = super().reconcile(crash)
        if self.recording and not crash:
            self.history = history.update_history(self.history, self.status)
        return decision

    def wait(self, seconds):
        self.now += seconds

    def train(self, first, last, stride=1, resumed=None, **count):
        """Does the steps from `first` to `last`, and prints every `stride`th."""
        for step in range(first, last + 1):
            self.now += 1
            if step % stride == 0:
                began = self.first.setdefault(self.status.round, (step, self.now))
                seen = StepCount(step, None, Confidence.NAMED, **count)
                trace = RankProgress(0, seen, self.now, *began, stride if step > began[0] else 0)
                trace = replace(trace, resumed=resumed)
                paces = {("worker", 0): ReplicaProgress(self.status.round, (trace,))}
                self.status = replace(self.status, progress=measure(self.status, paces))
                self.reconcile()

    def crash(self, takes=0):
        self.exits(self.pick(0), 1)
        self.deliver(self.pick(0))
        self.reconcile()
        self.wait(takes)
        self.settle()

    def all_report(self, **changes):
        for supervisor in self.supervisors.values():
            supervisor.update(**changes)
        self.settle()
        self.wait(3)  # for stacks, which these supervisors never send
        self.settle()

    def finish(self):
        for supervisor in self.supervisors.values():
            self.exits(supervisor, 0)
        self.settle()
        return self.report()

    def report(self, **spec):
        metadata = {"name": "job", "namespace": "x", "creationTimestamp": format_time(CREATED)}
        job = {"metadata": metadata, "spec": spec, "status": self.status.dump()}
        record = self.history and json.loads(json.dumps(self.history.dump()))
        return assemble(job, record, self.now)


def booked(report):
    return {part: round(seconds, 3) for part, seconds in report["seconds"].items() if seconds}


class AnyJob(Watched):
    @initialize(
        limit=st.sampled_from([-1, 2]),
        running=st.booleans(),
        is_old=st.booleans(),
        policy=st.sampled_from([GANG, ALONE]),
    )
    def start(self, limit, running, is_old, policy):
        self.create(limit, running, policy)
        if is_old:
            self.history, self.recording = None, False

    @rule(which=ANY, back=st.integers(0, 5), stride=st.integers(1, 2))
    def steps_are_made(self, which, back, stride):
        if self.pick(which, lambda s: s.running) and self.status.group:
            known = self.status.progress
            first = (
                max(1, known.step + 1 - back * (known.round < self.status.round)) if known else 1
            )
            self.train(first, first + 3, stride)

    @rule(recording=st.booleans())
    def the_record_falls_behind_or_catches_up(self, recording):
        self.recording = recording
        self.check_report()

    def check_report(self):
        report = self.report()
        wall = (self.status.completion_time or self.now) - CREATED
        assert report["wallSeconds"] == pytest.approx(wall, abs=1e-4)
        assert sum(report["seconds"].values()) == pytest.approx(wall, abs=1e-4)
        assert min(report["seconds"].values()) >= 0
        assert 0 <= (report["goodputPercent"] or 0) <= 100
        timeline = report["timeline"]
        assert [each["end"] for each in timeline[:-1]] == [each["start"] for each in timeline[1:]]
        folded = history.update_history(self.history, self.status)
        assert history.update_history(folded, self.status) == folded

    def teardown(self):
        if hasattr(self, "plan"):
            self.check_report()


@pytest.mark.parametrize("cap", [2, 100])
def test_the_parts_add_up_to_the_wall_time_whatever_happens(cap, monkeypatch):
    for name in ("MAX_SPANS", "MAX_ROUNDS", "MAX_INCIDENTS", "MAX_SAMPLES"):
        monkeypatch.setattr(history, name, cap)
    case = AnyJob.TestCase()
    case.settings = settings(max_examples=30, stateful_step_count=40, phases=[Stage.generate])
    case.runTest()


def test_a_crash_costs_its_recovery_and_the_steps_since_the_checkpoint():
    job = Watched().create()
    job.wait(7)
    job.train(1, 100)
    job.wait(1)
    job.crash(takes=2)
    job.wait(3)
    job.train(81, 90)
    assert (job.status.progress.step, job.status.progress.earlier_step) == (90, 100)
    job.train(91, 150)
    report = job.finish()
    parts = {"queueing": 10, "starting": 5, "training": 151, "repeated": 20, "recovering": 2}
    assert booked(report) == parts | {"setup": 7 + 3}
    assert report["incidents"][0]["lostSeconds"] == 2 + 3 + 20
    assert report["goodputPercent"] == round(100 * 151 / 198, 1)
    rounds = [(r["number"], r["sizes"], r["firstStep"], r["lastStep"]) for r in report["rounds"]]
    assert rounds == [(1, {"worker": 2}, 1, 100), (2, {"worker": 2}, 81, 150)]
    assert [(each["round"], each["kind"]) for each in report["incidents"]] == [(1, "failure")]
    assert report["notes"] == []


def saved(report):
    return {each["option"]: each["seconds"] for each in report["savings"]}


def crashed_after_100_steps(resumes_at, **resumed):
    """The restart takes 2 s, and the script's set-up 30 s."""
    job = Watched().create()
    job.train(1, 100)
    job.wait(1)
    job.crash(takes=2)
    job.wait(30)
    job.train(resumes_at + 1, 120, **resumed)
    return job


def test_the_report_says_what_each_kind_of_recovery_would_have_saved():
    job, both = crashed_after_100_steps(80), "paceline.train and --spares 1"
    fixed = job.report(roles={"worker": {"replicas": 2}})
    assert saved(fixed) == {"--keep-state DIR": 19, "paceline.train": 19, both: 19 + 30}
    elastic = job.report(roles={"worker": {"replicas": 2, "minReplicas": 1}})
    assert saved(elastic) == {"--keep-state DIR": 19, "paceline.train": 19 + 32}
    assert saved(job.report(framework="jax")) == saved(job.report(keepState="state")) == {}


def test_a_job_is_not_advised_to_use_what_it_has():
    restarted = crashed_after_100_steps(100, resumed=100)
    assert saved(restarted.report(roles={"worker": {"replicas": 2}})) == {}
    job = Watched().create()
    job.train(1, 100, resumed=0)
    incident = Incident("failure", "Error", "", 1, job.now, "worker", 1, in_place=True)
    job.status = replace(job.status, incident=incident, counts=Counts(failures=1))
    job.reconcile()
    job.wait(32)
    job.train(101, 120, resumed=0)
    report = job.report(roles={"worker": {"replicas": 2}})
    assert saved(report) == {"--spares 1": 30}
    assert {"inPlace": True, "lostSeconds": 32}.items() <= report["incidents"][0].items()
    assert saved(job.report(roles={"worker": {"replicas": 2, "spares": 1}})) == {}


def test_a_later_wait_for_the_lost_rank_belongs_to_the_cost_of_its_incident():
    job = Watched().create()
    job.train(1, 100, resumed=0)
    incident = Incident("failure", "Error", "", 1, job.now, "worker", 1, in_place=True)
    job.status = replace(job.status, incident=incident, counts=Counts(failures=1))
    job.reconcile()
    job.wait(2)
    job.train(101, 110, resumed=0)
    waiting = replace(job.status.group, in_place=InPlace(waiting_since=job.now))
    job.history = history.update_history(job.history, replace(job.status, group=waiting))
    job.wait(30)
    job.train(111, 120, resumed=0)
    report = job.report()
    assert (report["incidents"][0]["lostSeconds"], report["seconds"]["recovering"]) == (32, 32)


def test_a_restart_on_request_would_still_need_the_set_up():
    job = Watched().create()
    job.train(1, 10)
    job.restart()
    job.settle()
    job.wait(30)
    job.train(11, 20)
    report = job.report(roles={"worker": {"replicas": 2, "minReplicas": 1}})
    assert (report["incidents"][0]["lostSeconds"], report["savings"]) == (30, [])


@pytest.mark.parametrize("incidents_kept", [100, 1])
def test_an_incident_within_a_round_costs_the_pause_in_the_steps(incidents_kept, monkeypatch):
    monkeypatch.setattr(history, "MAX_INCIDENTS", incidents_kept)
    job = Watched().create(policy=ALONE)
    for first, pause in [(1, 4), (101, 0), (201, 7)]:
        job.train(first, first + 49)
        job.crash(takes=pause)
        job.train(first + 50, first + 99)
    report = job.finish()
    assert len(report["rounds"]) == 1
    assert booked(report)["recovering"] == 11
    costs = [(each["inRound"], each["lostSeconds"]) for each in report["incidents"]]
    assert costs == [(True, 4), (True, 0), (True, 7)][-incidents_kept:]


def test_a_pause_within_a_round_counts_while_it_lasts():
    job = Watched().create(policy=ALONE)
    job.train(1, 10)
    job.crash(takes=21)
    assert booked(job.report()) == {"queueing": 10, "starting": 5, "training": 11, "recovering": 20}


def test_steps_that_are_not_printed_are_training_too():
    job = Watched().create()
    job.train(1, 100, stride=25)
    assert booked(job.finish()) == {"queueing": 10, "starting": 5, "training": 100}


def test_the_time_until_a_fault_is_noticed_is_no_training():
    job = Watched().create()
    job.train(1, 10)
    job.wait(41)
    job.a_replica_is_hit(1, "lost")
    job.settle()
    assert booked(job.report()) == {"queueing": 10, "starting": 5, "training": 11, "recovering": 40}


def test_a_round_that_dies_before_its_first_step_is_set_up():
    job = Watched().create()
    job.train(1, 10)
    job.crash()
    job.wait(30)
    job.crash()
    assert job.status.progress.round < job.status.round
    job.train(11, 20)
    assert booked(job.finish()) == {"queueing": 10, "starting": 5, "training": 20, "setup": 30}


@pytest.mark.parametrize("has_steps", [True, False])
def test_a_hang_counts_from_the_last_sign_of_life(has_steps):
    job = Watched().create(limit=0, hangTimeoutSeconds=60)
    job.train(1, 10, stride=1 if has_steps else 99)
    job.wait(57)
    job.all_report(silent=True)
    assert booked(job.report()) == {"queueing": 10, "starting": 5, "training": 10, "hanging": 60}


@pytest.mark.parametrize(("outcome", "hanging"), [("goes on", 0), ("finishes", 0), ("falls", 103)])
def test_a_suspected_hang_stays_one_only_if_the_round_falls(outcome, hanging):
    job = Watched().create()
    job.train(1, 10)
    job.wait(100)
    job.all_report(motion="still", still_since=job.now - 100)
    assert booked(job.report())["hanging"] == 103
    if outcome == "goes on":
        job.all_report(motion="moving")
    else:
        job.finish() if outcome == "finishes" else job.crash()
    assert job.report()["seconds"]["hanging"] == hanging


def test_suspended_time_is_queueing_and_is_named():
    job = Watched().create()
    job.train(1, 10)
    job.suspend_or_resume(True)
    job.settle()
    job.wait(100)
    job.suspend_or_resume(False)
    job.settle()
    job.wait(4)
    job.train(11, 20)
    report = job.finish()
    assert booked(report) == {"queueing": 110, "starting": 5, "setup": 4, "training": 20}
    assert report["savings"] == []
    assert report["suspendedSeconds"] == 100


def test_an_epoch_of_another_length_is_not_taken_for_repeated_work():
    job = Watched().create()
    job.train(1, 40, epoch_steps=20)
    job.crash()
    job.train(21, 30, epoch_steps=10)
    assert "repeated" not in booked(job.finish())


def test_the_rate_is_that_of_late_and_of_the_present_size():
    job = Watched().create()
    job.train(1, 10)
    assert (job.status.progress.rate, job.status.progress.replicas) == (1, 2)
    job.scale(1)
    job.settle()
    job.train(11, 11)
    assert (job.status.progress.rate, job.status.progress.replicas) == (None, 1)
    job.train(12, 40)
    for step in range(41, 141):
        job.wait(3)
        job.train(step, step)
    assert job.status.progress.rate == pytest.approx(0.25, rel=0.02)


def test_totals_survive_the_cap_and_the_record_stays_small():
    job = Watched().create()
    for round_ in range(130):
        job.train(3 * round_ + 1, 3 * round_ + 4)
        job.crash(takes=2)
    report = job.report()
    parts = {"queueing": 10, "starting": 5, "training": 391, "repeated": 129, "recovering": 260}
    assert booked(report) == parts
    assert report["notes"] == ["Not listed: 31 rounds and 30 incidents."]
    assert len(json.dumps(job.history.dump())) < 120_000
    times = [datetime.fromisoformat(each["time"]).timestamp() for each in report["samples"]]
    assert times[0] < 1010 and times[-1] > job.now - 10 and len(times) <= history.MAX_SAMPLES


def test_without_steps_the_report_says_that_it_cannot_tell():
    job = Watched().create()
    job.wait(20)
    report = job.finish()
    assert booked(report) == {"queueing": 10, "starting": 5, "training": 20}
    assert not report["hasSteps"] and "progressPattern" in report["notes"][0]
    assert job.status.progress is None


def test_a_job_from_before_there_were_histories_is_not_guessed_at():
    job = Watched().create()
    job.wait(20)
    job.crash()
    job.history, job.recording = None, False
    job.wait(30)
    assert booked(job.report()) == {"unrecorded": 35, "training": 30}
    report = job.finish()
    assert (booked(report), report["goodputPercent"]) == ({"unrecorded": 65}, None)
    assert len(report["incidents"]) == 1 and "No history was recorded" in report["notes"][0]


def test_a_record_of_a_newer_format_is_refused():
    job = Watched().create()
    job.history = replace(job.history, version=2)
    with pytest.raises(PacelineError, match="newer format"):
        job.report()


def test_a_history_comes_back_from_its_record_as_it_was():
    job = Watched().create()
    job.train(1, 3)
    job.crash()
    assert History.load(json.loads(json.dumps(job.history.dump()))) == job.history
