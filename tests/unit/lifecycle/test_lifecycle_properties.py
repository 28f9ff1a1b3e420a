"""The lifecycle of one group of equals, under random orders of events."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule
from simulation import ANY, Simulation

from paceline.api.plan import RolePlan
from paceline.api.status import Phase, from_ranges
from paceline.protocol.messages import Exit

FALLOUT = "RuntimeError: Connection closed by peer"


class Job(Simulation):
    @initialize(
        least=st.integers(1, 2),
        policy=st.sampled_from(["OnFailure", "OnFailure", "ExitCode", "Never", "Always"]),
        limit=st.sampled_from([-1, 0, 2, 5]),
        running=st.booleans(),
        spares=st.sampled_from([0, 0, 1, 2]),
    )
    def create(self, least, policy, limit, running, spares):
        role = RolePlan(desired=3, least=least, restart_policy=policy, spares=spares)
        self.begin({"worker": role}, limit, running)

    def node_for(self, slot):
        return f"node-{len(self.incarnations)}"

    def check_step(self, before, decision):
        super().check_step(before, decision)
        after = decision.status
        if after.phase is Phase.SUCCEEDED and not before.final:
            assert {
                (before.round, slot) for slot in from_ranges(before.group.members)
            } <= self.finished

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

    @invariant()
    def a_victim_is_never_blamed(self):
        assert self.status.phase is not Phase.FAILED or FALLOUT not in self.status.message

    @invariant()
    def members_of_a_round_agree_on_it(self):
        for places in self.rounds_run.values():
            ranks, sizes = zip(*places.values(), strict=True)
            assert len(set(sizes)) == 1
            assert len(set(ranks)) == len(ranks)
            assert max(ranks) < sizes[0]


TestLifecycle = Job.TestCase
TestLifecycle.settings = settings(max_examples=150, stateful_step_count=50)
