"""No message that the controller accepts can keep it from deciding, or from storing what it has.

These go through its own reader, recorders, lifecycle and orders, with simulated time.
"""

import asyncio
import json
import math
import random
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
from fuzz.messages import reports, sound, spoiled
from fuzz.mutation import places
from fuzz.trials import fuzz
from simulation import Rehearsal

from harness import launched, manifest
from paceline.api.status import Status
from paceline.controller.recorders.base import Sender, StatusChange
from paceline.controller.recorders.caches import CacheBudget
from paceline.controller.recorders.job_recorders import JobRecorders
from paceline.controller.supervisors.messages import MALFORMED, read_message
from paceline.controller.supervisors.orders import Orders
from paceline.frameworks.contract import POD_TRAITS
from paceline.lifecycle import decide
from paceline.lifecycle.rounds.directives import directives
from paceline.protocol.messages import encode
from paceline.records.findings import of_incident

_ENDLESS = {"policy": {"backoffLimit": -1}, "spec": {"monitor": {"hangTimeoutSeconds": 5}}}
JOBS = [
    manifest(replicas=2, minReplicas=1, **_ENDLESS),
    manifest(policy={"backoffLimit": 0}),
    launched(["mpirun", "python", "train.py"], **_ENDLESS),
    manifest(framework="tensorflow", replicas=2, **_ENDLESS),
]
JOBS[-1]["spec"]["roles"]["ps"] = {"command": ["python", "train.py"]}


def storable(body, limit):
    """As an API server would need it."""
    text = json.dumps(body, allow_nan=False, ensure_ascii=False).encode()
    assert len(text) < limit
    numbers = (p[key] for p, key in places(body) if isinstance(p[key], int))
    assert all(abs(number) < 2**63 for number in numbers)
    return json.loads(text)


class Records:
    seconds_between_writes = 0

    async def load(self, name):
        return None

    async def save(self, name, body):
        storable(body, 1 << 20)


class Subject:
    """A running job, of which only the messages given here are heard from now on."""

    def __init__(self, document):
        running = Rehearsal(document)
        self.job, self.plan, self.status = running.job, running.plan, running.status
        self.replicas, self.now = {r.slot: r for r in running.observations()}, running.now
        self.recorders = JobRecorders(Records(), lambda: None, CacheBudget())

    def hear(self, replica, message):
        session = SimpleNamespace(send=json.dumps)
        self.recorders.on_message(Sender(replica.slot, replica.incarnation), message, session)
        if "report" in message:
            self.replicas[replica.slot] = replace(replica, report=message["report"])

    def decide(self):
        job, plan, before, seen = self.job, self.plan, self.status, list(self.replicas.values())
        decision = decide(
            plan, self.recorders.before_decision(before), before.grant, seen, self.now
        )
        assert decision.wake is None or decision.wake > self.now
        decided = StatusChange(job, plan, before, decision.status, seen, self.now)
        status = self.recorders.before_store(decided)
        self.status = Status.load(storable(status.dump(), 32 << 10))
        orders = Orders(1, job, "uid", plan, status, seen, self.address, POD_TRAITS)
        for slot, directive in directives(plan, status, seen).items():
            storable(orders.of(slot, directive, self.address(slot), {}), 32 << 10)
        self.recorders.after_store(replace(decided, status=status))
        if history := self.recorders.history.latest():
            storable(history.dump(), 1 << 20)
        if status.counts != before.counts:
            storable(of_incident(plan, status.incident, seen), 4 << 20)

    def address(self, slot):
        return self.replicas[slot].report.address


async def converse(rng):
    subject, accepted = Subject(rng.choice(JOBS)), 0
    for _ in range(12):
        replica, group = rng.choice(list(subject.replicas.values())), subject.status.group
        turn = group.attempt(replica.slot).version if group else 0
        probe = group.stack_request.id if group and group.stack_request else "end"
        line = spoiled(rng, sound(rng, subject.status.round, subject.now, turn, probe))
        try:
            message = read_message(line)
        except MALFORMED:
            continue
        accepted += 1
        subject.hear(replica, message)
        subject.decide()
        subject.now += rng.choice([0, 1, 10])
        await asyncio.sleep(0)
    subject.recorders.close()
    return accepted > 6


@pytest.mark.parametrize(
    "extremes",
    [
        {int: 10**30},
        {int: -(10**30)},
        {float: 1e300},
        {float: math.nan},
        {str: "x" * 100_000},
        {str: "\ud800"},
    ],
    ids=lambda extremes: ascii(extremes)[:24],
)
def test_a_report_with_every_value_of_one_type_at_an_extreme(extremes):
    """But for those that say which round and which question it is about."""

    def extreme(report):
        report = json.loads(json.dumps(asdict(report)))
        for parent, key in places(report):
            if (
                key not in ("round", "turn", "motion", "stacks_for")
                and parent[key] != report["state"]
            ):
                parent[key] = extremes.get(type(parent[key]), parent[key])
        return read_message(encode({"report": report}))

    async def go_through_a_standstill_and_a_failure():
        subject = Subject(JOBS[0])
        for stage in (1, 1, 3, 4, 0):
            for replica in list(subject.replicas.values()):
                probe = subject.status.group and subject.status.group.stack_request
                known = reports(random.Random(0), 1, subject.now, 0, probe.id if probe else "")
                subject.hear(replica, extreme(known[stage]))
            subject.decide()
        subject.recorders.close()
        assert subject.status.counts.failures == 1

    asyncio.run(go_through_a_standstill_and_a_failure())


def test_messages():
    fuzz(40, lambda rng: asyncio.run(converse(rng)))
