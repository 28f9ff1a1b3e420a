"""Drives the lifecycle through random orders of events, with simulated supervisors.

Reports and orders travel late and independently, and the controller may crash between storing a
decision and acting on it.
"""

import json
from dataclasses import dataclass, field, replace

from foreign_jobs import read
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from paceline.api.manifest import RunPolicy
from paceline.api.monitor import Monitor
from paceline.api.plan import Plan
from paceline.api.status import Phase, Status, from_ranges, from_runs
from paceline.api.submission import Requests
from paceline.frameworks import plan_of
from paceline.lifecycle import decide
from paceline.lifecycle.failures.size_fallback import with_fallback
from paceline.lifecycle.inputs import Gone, Replica
from paceline.lifecycle.replica_actions import Create, DeleteJob, Dismiss, Forget, Kill
from paceline.lifecycle.rounds.directives import directives
from paceline.protocol.messages import Exit, Report
from paceline.scheduling.model import Claim, ClusterResources, Node, Settings
from paceline.scheduling.scheduler import schedule

ANY = st.integers(0, 11)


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


class Simulation(RuleBasedStateMachine):
    def begin(self, roles, limit, running, **monitor):
        policy = RunPolicy.model_validate({"backoffLimit": limit})
        self.follow(Plan(roles, policy, monitor=Monitor(**monitor)), running)

    def follow(self, plan, running=True):
        self.plan = plan
        self.status = Status()
        self.now = 1000.0
        self.supervisors = {}
        self.own_faults = 0  # the most failures that could rightly be counted
        self.incarnations = set()
        self.rounds_run = {}  # round -> {(slot, turn): (rank, world size)}
        self.finished = set()  # (round, slot) that exited 0 unasked
        self.reconcile()
        if running:
            self.settle()

    def pick(self, number, condition=lambda s: not s.gone):
        fitting = [s for _, s in sorted(self.supervisors.items()) if condition(s)]
        return fitting[number % len(fitting)] if fitting else None

    def is_helper(self, supervisor):
        return supervisor.seen.role in self.plan.helpers

    def trainers(self):
        return [s for s in self.supervisors.values() if s.running and not self.is_helper(s)]

    def node_for(self, slot):
        """None: there is no room for it."""
        return ""

    def observations(self):
        return [supervisor.seen for supervisor in self.supervisors.values()]

    def reconcile(self, crash=False):
        before = self.status
        wants = not (before.final or self.plan.policy.suspend)
        roles = with_fallback(self.plan, before).with_positions(before).roles
        claim = Claim("job", "job", roles, active=wants, grant=before.grant)
        grant = schedule(
            [claim], ClusterResources([Node("n", {})], ignores_unlisted=True), Settings(), self.now
        ).grants["job"]
        decision = decide(self.plan, before, grant, self.observations(), self.now)
        self.check_step(before, decision)
        if decision.status != before:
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
            assert not self.trainers(), "rounds never overlap"
            least = with_fallback(self.plan, after).roles["worker"].least
            assert len(from_ranges(after.group.members)) >= least
            assert not self.plan.policy.suspend
        if group := after.group:
            order = from_runs(group.rank_order)
            assert len(set(order)) == len(order)
            assert set(order) >= from_ranges(group.members), "every member has a stored rank"
            if before.group and before.round == after.round:
                earlier = from_runs(before.group.rank_order) or order
                assert [s for s in order if s in earlier] == [s for s in earlier if s in order]
            nodes = group.nodes()
            for replica in self.observations():
                if replica.slot in group.present and replica.runs_in(after.round):
                    assert nodes.get(replica.slot, "") == replica.node
        if after.phase is Phase.RUNNING:
            assert any(
                not r.gone and r.state_in(after.round) == "running" for r in self.observations()
            )
        elif not after.final:
            assert after.message, "nothing waits silently"

    def carry_out(self, action):
        assert not isinstance(action, DeleteJob)
        if isinstance(action, Create):
            assert action.slot not in self.supervisors, (
                "a slot is free only once its holder has gone"
            )
            assert (action.slot, action.incarnation) not in self.incarnations
            self.incarnations.add((action.slot, action.incarnation))
            node = self.node_for(action.slot)
            trouble = "no room" if node is None else ""
            replica = Replica(
                *action.slot, action.incarnation, node=node or "", blocked_reason=trouble
            )
            self.supervisors[action.slot] = Supervisor(replica)
            return
        supervisor = self.supervisors[action.slot]
        if isinstance(action, Forget):
            assert self.supervisors.pop(action.slot).gone
        elif isinstance(action, Dismiss):
            assert supervisor not in self.trainers(), (
                "ranks are stopped by order, with their grace period"
            )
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
        elif supervisor.seen.blocked_reason:
            return
        elif not report.ready:
            supervisor.update(ready=True, port=1)
        elif order.verb != "prepare" and (order.round, order.attempt) > (report.round, report.turn):
            assert not supervisor.running
            supervisor.stopping = False
            supervisor.update(
                round=order.round,
                turn=order.attempt,
                state="running" if order.verb == "run" else "stopped",
                exits=(),
            )
            if self.is_helper(supervisor):
                return
            place = order.place["first_rank"], order.place["world_size"]
            assert (slot, order.attempt) not in self.rounds_run.setdefault(order.round, {})
            self.rounds_run[order.round][slot, order.attempt] = place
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
            before = self.snapshot()
            for supervisor in list(self.supervisors.values()):
                if not supervisor.gone:
                    self.work(supervisor)
                self.deliver(supervisor)
            self.reconcile()
            if self.snapshot() == before:
                return

    def snapshot(self):
        return self.status, {slot: replace(each) for slot, each in self.supervisors.items()}

    @rule(seconds=st.sampled_from([0.5, 4, 60]))
    def time_passes(self, seconds):
        self.now += seconds
        self.reconcile()

    @rule(which=ANY, code=st.sampled_from([0, 0, 1, 137]))
    def a_rank_exits(self, which, code):
        if supervisor := self.pick(
            which, lambda s: s.running and not s.stopping and not s.report.leaving
        ):
            self.exits(supervisor, code)

    def exits(self, supervisor, code, tail=""):
        if not code and self.plan.roles[supervisor.seen.role].policy.is_server:
            return
        state = "stopped" if code else "finished"
        supervisor.update(state=state, exits=(Exit(0, code, self.now, tail=tail),))
        self.own_faults += bool(code) and not self.is_helper(supervisor)
        if not code:
            self.finished.add((supervisor.report.round, supervisor.seen.slot))

    @rule(which=ANY, how=st.sampled_from(["evicted", "lost", "killed"]))
    def a_replica_is_hit(self, which, how):
        if supervisor := self.pick(which):
            if how == "evicted":
                supervisor.update(leaving=True)
            else:
                supervisor.gone = Gone(Exit(None, 137, self.now, "SIGKILL"), lost=how == "lost")
                self.own_faults += how == "killed" and not self.is_helper(supervisor)

    @rule(size=st.integers(1, 4))
    def scale(self, size):
        role = self.plan.roles["worker"]
        role = replace(role, desired=max(size, role.least))
        self.plan = replace(self.plan, roles=self.plan.roles | {"worker": role})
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
        ending = self.status.group and self.status.group.ending
        failed = self.status.phase is Phase.FAILED or bool(ending and ending.kind is None)
        # Beyond the budget such a replica is given up, and the job goes on.
        expendable = self.plan.roles["worker"].policy.optional
        assert limit < 0 or expendable or failures <= limit + failed
        if self.status.phase is Phase.FAILED:
            assert self.status.incident.kind == "failure"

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
            running = {s.seen.slot for s in self.trainers()}
            plan = with_fallback(self.plan, status).with_positions(status)
            expected = plan.desired - status.group.dropped
            spares = status.roles["worker"].spares
            assert not spares or status.group.finished or spares.ready == spares.desired
            for name in self.plan.helpers:
                expected.remove((name, 0))
                assert status.roles[name].active != bool(status.internal.helpers[name].outcome)
            assert status.group.finished or running - self.plan.held == expected - self.plan.held
            awaited = {s for s in running if self.plan.roles[s[0]].policy.must_succeed != "none"}
            assert awaited, "somebody runs whose end would end the job"
        self.now += 1
        decision = self.reconcile()
        assert (decision.status, decision.actions) == (status, []), "at rest, nothing is written"


class Rehearsal(Simulation):
    """One chosen order of events, for a job as its manifest has it."""

    def __init__(self, document, running=True):
        super().__init__()
        ((self.job, _),) = read(document).jobs
        self.follow(plan_of(self.job, Requests()), running)

    def wait(self, seconds):
        self.now += seconds
        self.settle()

    def ends(self, name, code, tail="", then=40):
        """By default, enough time then passes for any back-off."""
        role, _, index = name.partition("-")
        assert self.supervisors[role, int(index)].running
        self.exits(self.supervisors[role, int(index)], code, tail)
        self.settle()
        self.wait(then)

    def fails(self, name="worker-1", error="ValueError: no good", then=40):
        frames = 'Traceback (most recent call last):\n  File "train.py", line 1, in <module>\n'
        self.ends(name, 1, frames + error, then)

    def runs(self):
        """What each replica that runs is at: a value changes whenever its ranks restart."""
        running = (s for s in self.supervisors.values() if s.running)
        return {s.seen.name: (s.seen.incarnation, s.report.round, s.report.turn) for s in running}

    @property
    def verdict(self):
        return self.status.phase, self.status.reason
