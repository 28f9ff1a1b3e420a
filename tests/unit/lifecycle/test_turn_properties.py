"""The lifecycle of roles that restart alone, under random orders of events."""

from dataclasses import replace

import hypothesis
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule
from simulation import ANY, Simulation

from paceline.api.plan import Conduct, RolePlan
from paceline.api.status import Phase
from paceline.frameworks.helpers import CONDUCT as HELPER

SERVER = Conduct(awaited="none", serves=True)
ALONE = replace(SERVER, alone=True)
SHAPES = [
    {"chief": Conduct(), "worker": ALONE, "ps": SERVER},
    {"ps": SERVER, "worker": Conduct(alone=True, transient=True, expendable=True)},
    {
        "worker": Conduct(alone=True, transient=True, awaited="first"),
        "ps": SERVER,
        "evaluator": Conduct(alone=True, awaited="none", essential=False),
    },
    {"worker": Conduct(alone=True), "ps": SERVER},
    {"chief": Conduct(alone=True), "worker": Conduct(alone=True), "ps": ALONE, "aide": HELPER},
    {"worker": Conduct(), "aide": HELPER},
    {"launcher": Conduct(duty="launcher"), "worker": replace(ALONE, transient=True, duty="host")},
]


class Job(Simulation):
    @initialize(
        shape=st.sampled_from(SHAPES),
        least=st.integers(1, 2),
        policy=st.sampled_from(["OnFailure", "OnFailure", "ExitCode", "Never"]),
        limit=st.sampled_from([-1, -1, 0, 3]),
        running=st.booleans(),
    )
    def create(self, shape, least, policy, limit, running):
        roles = {name: RolePlan(1, 1, conduct=conduct) for name, conduct in shape.items()}
        roles["worker"] = replace(roles["worker"], desired=3, least=least, restart_policy=policy)
        self.begin(roles, limit, running)

    def conduct(self, supervisor):
        return self.plan.roles[supervisor.seen.role].conduct

    def check_step(self, before, decision):
        super().check_step(before, decision)
        if decision.status.phase is Phase.SUCCEEDED and not before.final:
            roles = {slot[0] for round_, slot in self.finished if round_ == before.round}
            assert roles >= {n for n, r in self.plan.roles.items() if r.conduct.awaited != "none"}

    def come_to_rest(self):
        for _ in range(3):
            self.settle()
            self.now += 61
        self.settle()

    @rule(which=ANY, how=st.sampled_from(["evicted", "lost", "killed", "rank"]))
    def one_that_restarts_alone_disturbs_nobody(self, which, how):
        self.come_to_rest()
        before, running = self.status, self.turns_that_run()
        hit = self.pick(which)
        if not (hit and hit.running and self.conduct(hit).alone) or before.group.finished:
            return
        if how == "rank":
            self.exits(hit, 137)
        else:
            self.a_replica_is_hit(which, how)
        self.come_to_rest()
        after = self.status
        failed = how in ("killed", "rank") and hit.seen.slot not in self.plan.held
        assert after.counts.failures == before.counts.failures + failed
        if not after.final:
            assert after.round == before.round
            assert {slot for slot, _ in running - self.turns_that_run()} == {hit.seen.slot}

    def turns_that_run(self):
        return {(slot, s.report.turn) for slot, s in self.supervisors.items() if s.running}

    @rule(index=st.integers(0, 3))
    def one_is_removed_by_name(self, index):
        role = self.plan.roles["worker"]
        if index in role.indexes(role.desired) and role.desired > role.least:
            role = replace(role, desired=role.desired - 1, vacant=role.vacant | {index})
            self.plan = replace(self.plan, roles=self.plan.roles | {"worker": role})
            self.reconcile()

    @rule(hold=st.booleans())
    def a_newcomer_is_held_back_or_let_in(self, hold):
        role, before = self.plan.roles["worker"], self.plan
        self.come_to_rest()
        grown = replace(role, desired=role.desired + (hold and role.desired < 4))
        self.plan = replace(before, roles=before.roles | {"worker": grown})
        self.plan = replace(self.plan, held=frozenset(self.plan.desired - before.desired))
        self.reconcile()

    @rule(size=st.integers(1, 4))
    def scale(self, size):
        self.plan = replace(self.plan, held=frozenset())
        super().scale(size)

    @invariant()
    def no_two_that_run_share_a_rank(self):
        ranks = [
            self.rounds_run[s.report.round][slot, s.report.turn][0]
            for slot, s in self.supervisors.items()
            if s.running and slot[0] == "worker"
        ]
        assert len(set(ranks)) == len(ranks)


TestTurns = Job.TestCase
# Shrinking an example would take longer than a test may.
TestTurns.settings = settings(
    max_examples=60, stateful_step_count=30, phases=[hypothesis.Phase.generate]
)
