"""The lifecycle of roles that restart alone, under random orders of events."""

from dataclasses import replace

import hypothesis
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule
from simulation import ANY, Simulation

from paceline.api.plan import RolePlan, RolePolicy
from paceline.api.status import Phase
from paceline.frameworks.helpers import ROLE_POLICY as HELPER

SERVER = RolePolicy(must_succeed="none", is_server=True)
ALONE = replace(SERVER, restarts_alone=True)
SHAPES = [
    {"chief": RolePolicy(), "worker": ALONE, "ps": SERVER},
    {"ps": SERVER, "worker": RolePolicy(restarts_alone=True, dynamic=True, optional=True)},
    {
        "worker": RolePolicy(restarts_alone=True, dynamic=True, must_succeed="first"),
        "ps": SERVER,
        "evaluator": RolePolicy(restarts_alone=True, must_succeed="none", essential=False),
    },
    {"worker": RolePolicy(restarts_alone=True), "ps": SERVER},
    {
        "chief": RolePolicy(restarts_alone=True),
        "worker": RolePolicy(restarts_alone=True),
        "ps": ALONE,
        "aide": HELPER,
    },
    {"worker": RolePolicy(), "aide": HELPER},
    {"launcher": RolePolicy(duty="launcher"), "worker": replace(ALONE, dynamic=True, duty="host")},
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
        roles = {name: RolePlan(1, 1, policy=role_policy) for name, role_policy in shape.items()}
        roles["worker"] = replace(roles["worker"], desired=3, least=least, restart_policy=policy)
        self.begin(roles, limit, running)

    def role_policy(self, supervisor):
        return self.plan.roles[supervisor.seen.role].policy

    def node_for(self, slot):
        return f"node-{len(self.incarnations)}"

    def check_step(self, before, decision):
        super().check_step(before, decision)
        if decision.status.phase is Phase.SUCCEEDED and not before.final:
            roles = {slot[0] for round_, slot in self.finished if round_ == before.round}
            assert roles >= {
                n for n, r in self.plan.roles.items() if r.policy.must_succeed != "none"
            }

    def come_to_rest(self):
        for _ in range(3):
            self.settle()
            self.now += 61
        self.settle()

    @rule(which=ANY, how=st.sampled_from(["evicted", "lost", "killed", "rank"]))
    def one_that_restarts_alone_disturbs_nobody(self, which, how):
        self.come_to_rest()
        before, running = self.status, self.running_attempts()
        hit = self.pick(which)
        if (
            not (hit and hit.running and self.role_policy(hit).restarts_alone)
            or before.group.finished
        ):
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
            assert {slot for slot, _ in running - self.running_attempts()} == {hit.seen.slot}

    def running_attempts(self):
        return {(slot, s.report.turn) for slot, s in self.supervisors.items() if s.running}

    @rule(index=st.integers(0, 3))
    def one_is_removed_by_name(self, index):
        role = self.plan.roles["worker"]
        if index in role.indexes(role.desired) and role.desired - len(self.plan.held) > role.least:
            role = replace(role, desired=role.desired - 1, vacant=role.vacant | {index})
            self.plan = replace(self.plan, roles=self.plan.roles | {"worker": role})
            self.reconcile()

    @rule(hold=st.booleans())
    def a_newcomer_is_held_back_or_let_in(self, hold):
        role, before = self.plan.roles["worker"], self.plan
        self.come_to_rest()
        grown = replace(role, desired=role.desired + (hold and role.desired < 4))
        self.plan = replace(before, roles=before.roles | {"worker": grown})
        self.plan = replace(self.plan, held_positions=frozenset(self.plan.desired - before.desired))
        self.reconcile()

    @rule(size=st.integers(1, 4))
    def scale(self, size):
        self.plan = replace(self.plan, held_positions=frozenset())
        super().scale(size)

    @invariant()
    def no_two_that_run_share_a_rank(self):
        ranks = [
            self.rounds_run[s.report.round][slot, s.report.turn][0]
            for slot, s in self.supervisors.items()
            if s.running and slot[0] == "worker"
        ]
        assert len(set(ranks)) == len(ranks)


TestReplicaRestart = Job.TestCase
# Shrinking an example would take longer than a test may.
TestReplicaRestart.settings = settings(
    max_examples=60, stateful_step_count=30, phases=[hypothesis.Phase.generate]
)
