"""Drives the lifecycle through random orders of events, with simulated supervisors.

Reports and orders travel late and independently, and the controller may crash between storing a
decision and acting on it.
"""

import json
from dataclasses import dataclass, field, replace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from paceline.api.manifest import RunPolicy
from paceline.api.plan import Plan, RolePlan
from paceline.api.status import Phase, Status, from_ranges
from paceline.lifecycle import decide
from paceline.lifecycle.directives import directives
from paceline.lifecycle.observations import Gone, Replica
from paceline.lifecycle.population import Create, DeleteJob, Dismiss, Forget, Kill
from paceline.scheduling.scheduler import Capacity, Claim, schedule
from paceline.supervisor.protocol import Exit, Report

ANY = st.integers(0, 11)
FALLOUT = "RuntimeError: Connection closed by peer"


@dataclass
class Supervisor:
    seen: Replica  # what the controller knows
    report: Report = field(default_factory=Report)  # what is so
    gone: Gone | None = None
    stopping: bool = False

    @property
    def running(self):
        return not self.gone and self.report.state == "running"

    def update(self, **changes):
        self.report = replace(self.report, **changes)


class Job(RuleBasedStateMachine):
    @initialize(
        least=st.integers(1, 2),
        policy=st.sampled_from(["OnFailure", "OnFailure", "ExitCode", "Never", "Always"]),
        limit=st.sampled_from([-1, 0, 2, 5]),
        running=st.booleans(),
    )
    def create(self, least, policy, limit, running):
        role = RolePlan(desired=3, least=least, restart_policy=policy)
        self.plan = Plan({"worker": role}, RunPolicy.model_validate({"backoffLimit": limit}))
        self.status = Status()
        self.now = 1000.0
        self.supervisors = {}
        self.own_faults = 0  # the most failures that could rightly be counted
        self.incarnations = set()
        self.rounds_run = {}  # round -> {slot: (rank, world size)}
        self.finished = set()  # (round, slot) that exited 0 unasked
        self.reconcile()
        if running:
            self.settle()

    def pick(self, number, condition=lambda s: not s.gone):
        fitting = [s for _, s in sorted(self.supervisors.items()) if condition(s)]
        return fitting[number % len(fitting)] if fitting else None

    def observations(self):
        return [supervisor.seen for supervisor in self.supervisors.values()]

    def reconcile(self, crash=False):
        before = self.status
        wants = not (before.final or self.plan.policy.suspend)
        claim = Claim("job", "job", self.plan.roles, wants=wants, grant=before.grant)
        decision = decide(
            self.plan, before, schedule([claim], Capacity())["job"], self.observations(), self.now
        )
        self.check_step(before, decision)
        self.status = Status.load(json.loads(json.dumps(decision.status.dump())))
        for action in [] if crash else decision.actions:
            self.carry_out(action)
        return decision

    def check_step(self, before, decision):
        after = decision.status
        assert after.round - before.round in (0, 1)
        changes = [getattr(after.counts, k) - getattr(before.counts, k) for k in vars(after.counts)]
        assert sorted(changes) in ([0, 0, 0], [0, 0, 1]), "an incident is counted once"
        assert decision.wake is None or decision.wake > self.now
        if before.final:
            assert (after.phase, after.counts, after.round) == (
                before.phase,
                before.counts,
                before.round,
            )
        if after.round > before.round:
            assert not any(s.running for s in self.supervisors.values()), "rounds never overlap"
            assert len(from_ranges(after.group.members)) >= self.plan.roles["worker"].least
            assert not self.plan.policy.suspend
        if after.phase is Phase.RUNNING:
            assert any(
                not r.gone and r.state_in(after.round) == "running" for r in self.observations()
            )
        elif not after.final:
            assert after.message, "nothing waits silently"
        if after.phase is Phase.SUCCEEDED and not before.final:
            assert {
                (before.round, slot) for slot in from_ranges(before.group.members)
            } <= self.finished

    def carry_out(self, action):
        assert not isinstance(action, DeleteJob)
        if isinstance(action, Create):
            assert action.slot not in self.supervisors, (
                "a slot is free only once its holder has gone"
            )
            assert (action.slot, action.incarnation) not in self.incarnations
            self.incarnations.add((action.slot, action.incarnation))
            self.supervisors[action.slot] = Supervisor(Replica(*action.slot, action.incarnation))
            return
        supervisor = self.supervisors[action.slot]
        if isinstance(action, Forget):
            assert self.supervisors.pop(action.slot).gone
        elif isinstance(action, Dismiss):
            assert not supervisor.running, "ranks are stopped by order, with their grace period"
            supervisor.seen = replace(supervisor.seen, dismissed=True)
            supervisor.update(leaving=True)
        elif isinstance(action, Kill):
            supervisor.gone = supervisor.gone or Gone(
                Exit(None, 137, self.now, "SIGKILL"), lost=True
            )

    def work(self, supervisor):
        """The supervisor takes its next step."""
        report, slot = supervisor.report, supervisor.seen.slot
        order = directives(self.plan, self.status, self.observations())[slot]
        if supervisor.running and (supervisor.stopping or report.leaving):
            supervisor.update(state="stopped", exits=(Exit(0, 0, self.now, asked=True),))
        elif report.leaving:
            supervisor.gone = Gone(Exit(None, 1, self.now))
        elif not report.ready:
            supervisor.update(ready=True, port=1)
        elif order.verb != "prepare" and order.round > report.round:
            assert not supervisor.running
            supervisor.stopping = False
            supervisor.update(
                round=order.round, state="running" if order.verb == "run" else "stopped", exits=()
            )
            place = order.place["first_rank"], order.place["world_size"]
            assert slot not in self.rounds_run.setdefault(order.round, {})
            self.rounds_run[order.round][slot] = place
        elif order.verb == "stop":
            supervisor.stopping = True

    def deliver(self, supervisor):
        supervisor.seen = replace(supervisor.seen, report=supervisor.report, gone=supervisor.gone)

    @rule(which=ANY)
    def a_supervisor_works(self, which):
        if supervisor := self.pick(which):
            self.work(supervisor)

    @rule(which=ANY, crash=st.booleans())
    def a_report_arrives(self, which, crash):
        if supervisor := self.pick(which, lambda s: True):
            self.deliver(supervisor)
        self.reconcile(crash)

    @rule()
    def settle(self):
        for _ in range(8):
            for supervisor in list(self.supervisors.values()):
                if not supervisor.gone:
                    self.work(supervisor)
                self.deliver(supervisor)
            self.reconcile()

    @rule(seconds=st.sampled_from([0.5, 4, 60]))
    def time_passes(self, seconds):
        self.now += seconds
        self.reconcile()

    @rule(which=ANY, code=st.sampled_from([0, 0, 1, 137]))
    def a_rank_exits(self, which, code):
        if supervisor := self.pick(
            which, lambda s: s.running and not s.stopping and not s.report.leaving
        ):
            supervisor.update(
                state="stopped" if code else "finished", exits=(Exit(0, code, self.now),)
            )
            self.own_faults += bool(code)
            if not code:
                self.finished.add((supervisor.report.round, supervisor.seen.slot))

    @rule(which=ANY)
    def a_rank_falls_with_its_peer(self, which):
        self.fall_with_a_peer(which)

    def fall_with_a_peer(self, which):
        """No fault of its own, so it must never be counted: the real cause is always reported."""
        if not (victim := self.pick(which, lambda s: s.running)) or not self.status.group:
            return None
        peers = [self.supervisors[slot] for slot in from_ranges(self.status.group.members)]
        fell = [
            p
            for p in peers
            if p.report.round == victim.report.round and p.report.state != "finished"
        ]
        if any(p.gone or any(exit_.code or exit_.asked for exit_ in p.report.exits) for p in fell):
            victim.update(state="stopped", exits=(Exit(0, 1, self.now - 1, tail=FALLOUT),))
            return victim
        return None

    @rule(which=ANY, other=ANY, how=st.sampled_from(["evicted", "lost", "killed", "rank"]))
    def a_victim_is_seen_before_the_cause(self, which, other, how):
        """The order that matters most, and that single steps would seldom hit on."""
        if how == "rank":
            self.a_rank_exits(which, 137)
        else:
            self.a_replica_is_hit(which, how)
        if victim := self.fall_with_a_peer(other):
            self.deliver(victim)
            self.reconcile()

    @rule(which=ANY, how=st.sampled_from(["evicted", "lost", "killed"]))
    def a_replica_is_hit(self, which, how):
        if supervisor := self.pick(which):
            if how == "evicted":
                supervisor.update(leaving=True)
            else:
                supervisor.gone = Gone(Exit(None, 137, self.now, "SIGKILL"), lost=how == "lost")
                self.own_faults += how == "killed"

    @rule(size=st.integers(2, 4))
    def scale(self, size):
        self.plan = replace(
            self.plan, roles={"worker": replace(self.plan.roles["worker"], desired=size)}
        )
        self.reconcile()

    @rule(suspend=st.booleans())
    def suspend_or_resume(self, suspend):
        self.plan = replace(
            self.plan, policy=self.plan.policy.model_copy(update={"suspend": suspend})
        )
        self.reconcile()

    @rule()
    def restart(self):
        self.plan = replace(
            self.plan,
            requests=replace(self.plan.requests, restart=self.plan.requests.restart + "x"),
        )
        self.reconcile()

    @invariant()
    def only_the_jobs_own_faults_spend_the_budget(self):
        failures, limit = self.status.counts.failures, self.plan.policy.backoff_limit
        assert failures <= self.own_faults
        assert limit < 0 or failures <= limit + (self.status.phase is Phase.FAILED)
        if self.status.phase is Phase.FAILED:
            assert self.status.incident.kind == "failure"
            assert FALLOUT not in self.status.message

    @invariant()
    def members_of_a_round_agree_on_it(self):
        for places in self.rounds_run.values():
            ranks, sizes = zip(*places.values(), strict=True)
            assert len(set(sizes)) == 1
            assert len(set(ranks)) == len(ranks)
            assert max(ranks) < sizes[0]

    def teardown(self):
        """Left in peace, every job comes to rest, or runs at its full size."""
        if not hasattr(self, "plan"):
            return
        for _ in range(4):
            self.settle()
            self.now += 31
        self.settle()
        status, living = self.status, [s for s in self.supervisors.values() if not s.gone]
        if status.final or self.plan.policy.suspend:
            assert status.final or status.phase is Phase.SUSPENDED
            assert not living
        else:
            assert status.phase is Phase.RUNNING
            assert (
                status.group.finished
                or sum(s.running for s in living) == self.plan.roles["worker"].desired
            )
        self.now += 1
        decision = self.reconcile()
        assert (decision.status, decision.actions) == (status, []), "at rest, nothing is written"


TestLifecycle = Job.TestCase
TestLifecycle.settings = settings(max_examples=150, stateful_step_count=50)
