"""Jobs that follow their grants, with replicas that go only when a test lets them."""

import json
from collections import Counter
from dataclasses import replace
from decimal import Decimal

from paceline.api.model import GPU
from paceline.api.plan import RolePlan
from paceline.api.status import Status, slot_name
from paceline.scheduling.model import (
    LOCALHOST,
    Claim,
    ClusterResources,
    Cohort,
    Constraints,
    Node,
    Preemption,
    Queue,
    Quota,
    Settings,
)
from paceline.scheduling.placement.matching import node_matches, with_flavor
from paceline.scheduling.scheduler import schedule


def amounts(gpus=0, cpus=0):
    return {name: Decimal(n) for name, n in {GPU: gpus, "cpu": cpus}.items() if n}


def machine(gpus=4, cpus=0, **more):
    return ClusterResources([host(LOCALHOST, gpus, cpus)], ignores_unlisted=True, **more)


def host(name, gpus=4, cpus=0, **more):
    return Node(name, amounts(cpus=cpus), devices=tuple(map(str, range(gpus))), **more)


def node(name, gpus=4, cpus=64, **more):
    return Node(name, amounts(gpus, cpus), **more)


def nodes(count, gpus=4, cpus=64, **more):
    return ClusterResources(nodes=[node(f"n{n}", gpus, cpus) for n in range(count)], **more)


def quota(nominal, borrow=None, lend=None):
    return {GPU: Quota(*(n if n is None else Decimal(n) for n in (nominal, borrow, lend)))}


def queue(nominal, borrow=None, lend=None, preempts=(), **more):
    return Queue([{"": quota(nominal, borrow, lend)}], preemption=Preemption(*preempts), **more)


class Sharing:
    def __init__(self, cluster, **settings):
        self.cluster, self.settings = cluster, Settings(**settings)
        self.claims, self.now, self.binds = {}, 0.0, True
        self.evictions = Counter()

    def add(self, name, size=1, least=None, gpus=1, cpus=0, needs=None, spares=0, **more):
        role = RolePlan(size, least or size, resources=amounts(gpus, cpus), spares=spares)
        more = {"roles": {"worker": role}, **more}
        self.now += 1
        constraints = {"worker": needs} if needs else {}
        self.claims[name] = Claim(name, name, created=self.now, constraints=constraints, **more)
        return self

    def start(self, *args, **kwargs):
        return self.add(*args, **kwargs).settle()

    def change(self, name, **changes):
        self.claims[name] = replace(self.claims[name], **changes)
        return self

    def finish(self, *names):
        for name in names:
            del self.claims[name]
        return self.settle()

    def wait(self, seconds):
        self.now += seconds
        return self.settle()

    @property
    def sizes(self):
        return {name: sum(each.grant.sizes.values()) for name, each in self.claims.items()}

    def grant(self, name):
        return self.claims[name].grant

    def why(self, name):
        return f"{self.grant(name).reason}: {self.grant(name).shortfall}"

    def step(self):
        """One pass. Granted replicas appear at once."""
        self.result = schedule(list(self.claims.values()), self.cluster, self.settings, self.now)
        for name, claim in self.claims.items():
            grant = self.result.grants[name]
            if grant != claim.grant:
                grant = Status.load(json.loads(json.dumps(Status(grant=grant).dump()))).grant
            self.evictions[name] += bool(claim.grant.sizes and claim.active and not grant.sizes)
            alive = {slot: grant.devices.get(slot_name(slot), ()) for slot in grant.slots()}
            assert all(claim.alive.get(slot, each) == each for slot, each in alive.items())
            homes = {**claim.nodes, **(self.result.nodes.get(name, {}) if self.binds else {})}
            assert {slot_name(s): homes[s] for s, own in alive.items() if own} == grant.nodes
            unplaced = {
                slot: claim.unplaced.get(slot, self.now)
                for slot in {**claim.alive, **alive}
                if slot not in homes
            }
            since = grant.resized or grant.admitted if grant.sizes else None
            self.claims[name] = replace(
                claim,
                grant=grant,
                alive={**claim.alive, **alive},
                nodes=homes,
                unplaced=unplaced,
                training_since=since,
            )
        self.check()
        return self

    def let_go(self, *names):
        for name in names or self.claims:
            claim = self.claims[name]
            slots = claim.grant.slots()
            parts = {part: getattr(claim, part) for part in ("alive", "nodes", "unplaced")}
            self.change(name, **{p: {s: v[s] for s in v if s in slots} for p, v in parts.items()})
        return self

    def settle(self):
        for _ in range(40):
            before = dict(self.claims)
            if self.step().let_go().claims == before:
                return self
        raise AssertionError(f"the grants keep changing: {self.evictions}")

    def check(self):
        """Counts the replicas that exist, by rules written apart from the scheduler's."""
        on_node, in_queue, devices = Counter(), Counter(), []
        by_name = {each.name: each for each in self.cluster.nodes}
        for claim in self.claims.values():
            for name, size in claim.grant.sizes.items():
                role = claim.roles[name]
                assert role.least <= size <= role.desired + role.spares
            for slot, own in claim.alive.items():
                devices += [(claim.nodes[slot], device) for device in own]
                resources = claim.roles[slot[0]].resources
                flavors = claim.grant.flavors.get(slot[0], ())
                if home := by_name.get(claim.nodes.get(slot)):
                    assert len(own) == (0 if home.devices is None else resources.get(GPU, 0))
                    assert set(own) <= set(claim.visible_devices.get(home.name, home.devices or ()))
                    needs = claim.constraints.get(slot[0], Constraints())
                    for flavor in flavors:
                        needs = with_flavor(needs, self.cluster.flavors[flavor])
                    assert node_matches(home, needs)
                    assert claim.nodes[slot] not in claim.avoid
                for resource, amount in resources.items():
                    on_node[claim.nodes.get(slot), resource] += amount
                    in_queue[claim.grant.queue, *(flavors or [""]), resource] += amount
        assert len(devices) == len(set(devices))
        for (name, resource), used in on_node.items():
            if (home := by_name.get(name)) and not (resource == GPU and home.devices is not None):
                unlisted = used if self.cluster.ignores_unlisted else 0
                assert used + home.used.get(resource, 0) <= home.amounts.get(resource, unlisted)
        self._check_quotas(in_queue)

    def _check_quotas(self, in_queue):
        borrowed, lent = Counter(), Counter()
        for name, each in self.cluster.queues.items():
            root = each.cohort or name
            for _ in self.cluster.cohorts:
                root = self.cluster.cohorts.get(root, Cohort()).parent or root
            for flavor, quotas in (item for group in each.groups for item in group.items()):
                for resource, own in quotas.items():
                    over = in_queue[name, flavor, resource] - own.nominal
                    assert own.borrowing_limit is None or over <= own.borrowing_limit
                    limit = own.nominal if own.lending_limit is None else own.lending_limit
                    borrowed[root, flavor, resource] += max(over, 0)
                    lent[root, flavor, resource] += min(max(-over, 0), limit)
        if not any(each.groups for each in self.cluster.cohorts.values()):
            assert all(borrowed[key] <= lent[key] for key in borrowed)
