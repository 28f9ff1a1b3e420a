"""The shard queue's rules, its record, and the recorder that stores it."""

import asyncio
import json
import random
from collections import Counter
from dataclasses import replace

import pytest

from harness import manifest
from paceline.api.manifest import Job
from paceline.api.status import Attempt, Group, Incident, Phase, Status
from paceline.controller.recorders.base import Sender, StatusChange
from paceline.controller.recorders.shards import ShardRecorder
from paceline.errors import PacelineError
from paceline.records.shard_queue import LEFT_SECONDS, TrainerId
from paceline.records.shards import MAX_OPEN_SHARDS, MAX_QUEUES, Request, ShardQueues

JOB = Job.model_validate(manifest(replicas=4))
RUNNING = Status(Phase.RUNNING, round=1, group=Group({"worker": "0-3"}, 4, 1, 0, running=True))
TERMS = {"name": "default", "count": 3, "digest": "d", "passes": 1, "timeout": 60.0}
TERMS |= {"max_failures": 1, "verb": "next"}


class Master:
    """A book, with trainers that are known by their index."""

    def __init__(self, job=JOB, **terms):
        self.job, self.terms = job, TERMS | terms
        self.book, self.status, self.now, self.tickets = ShardQueues(), RUNNING, 0, {}

    def trainer_id(self, index):
        turn = self.status.group.attempt(("worker", index)).version
        return TrainerId("worker", index, self.status.round, turn, index)

    def ask(self, index, *, trainer_id=None, heed=True, **fields):
        trainer_id = trainer_id or self.trainer_id(index)
        own = {"holder": f"{index}.{trainer_id.attempt}", "ticket": self.tickets.get(trainer_id, 0)}
        request = Request.model_validate(self.terms | own | fields)
        answer = self.book.answer(self.job, self.status, trainer_id, request, self.now)
        if heed and "ticket" in answer:
            self.tickets[trainer_id] = answer["ticket"]
        return answer

    def next(self, index, **fields):
        answer = self.ask(index, **fields)
        return answer.get("shard", "over" if answer.get("over") else "wait")

    def restart(self, index, kind="failure", **culprit):
        group, culprit = self.status.group, {"role": "worker", "index": index} | culprit
        turns = group.attempts | {f"worker-{index}": Attempt(group.version + 1, 4, 0)}
        group = replace(group, version=group.version + 1, attempts=turns)
        incident = Incident(kind, "Error", "it died", 1, **culprit)
        self.status = replace(self.status, group=group, incident=incident)
        self.book.release_departed(self.job, self.status)

    def crash(self):
        self.book = ShardQueues.load(json.loads(json.dumps(self.book.dump())), self.now)

    @property
    def summary(self):
        return self.book.summary()["default"]


def test_a_pass_begins_only_when_the_last_is_whole():
    master = Master(passes=2)
    assert [master.next(i) for i in (0, 1, 0, 0, 1, 0)] == [0, 1, 2, "wait", 0, 1]
    assert master.summary.current_pass == 2
    assert [master.next(i) for i in (1, 1, 0, 1)] == [2, "wait", "over", "over"]


def test_the_manifests_passes_hold_for_the_default_queue_alone():
    master = Master(Job.model_validate(manifest(spec={"shards": {"passes": 5}})))
    assert [master.ask(0, name=name)["total"] for name in ("default", "other")] == [15, 3]


def test_a_repeated_question_changes_nothing():
    master = Master()
    master.next(0)
    first = master.ask(0, heed=False, failure="bad")
    stored = master.book.dump()
    assert master.ask(0, failure="bad") == first
    assert master.book.dump() == stored


def test_a_late_shard_goes_to_an_idle_trainer_and_its_stale_completion_is_refused():
    master = Master(count=2, max_failures=3)
    assert [master.next(i) for i in (0, 1, 1)] == [0, 1, "wait"]
    master.now = 60
    assert master.next(1) == 0
    assert master.ask(0)["refused"] and master.summary.done == 1
    master.now = 179  # a second try gets twice as long
    assert [master.next(0), master.next(1)] == ["wait", "over"]


def test_a_late_shard_is_left_to_its_holder_while_others_have_work():
    master = Master()
    master.next(0)
    master.now = 1000
    assert master.next(1) == 1
    assert not master.ask(0)["refused"] and master.summary.done == 1


def test_a_loop_that_was_left_gives_its_shard_up_soon():
    master = Master(count=1)
    master.next(0)
    master.ask(0, verb="leave")
    master.crash()
    assert master.next(1) == "wait"
    master.now = LEFT_SECONDS
    assert master.next(1) == 0


def test_a_new_controller_gives_each_lease_its_whole_time():
    master = Master(count=1)
    master.next(0)
    master.now = 59
    master.crash()
    master.now = 118
    assert master.next(1) == "wait"


def test_a_discard_is_told_ends_its_pass_and_comes_back_in_the_next():
    master = Master(count=2, passes=2)
    assert [master.next(0), master.next(0), master.next(0, failure="x")] == [0, 1, 1]
    answer = master.ask(0, failure="no\n\x1b[31mgood")
    assert (answer["pass"], answer["shard"]) == (2, 0)
    assert answer["discards"] == [{"number": 1, "shard": 1, "in_pass": 1, "why": "no ?[31mgood"}]
    assert master.summary.last_discarded == "shard 1, in pass 1: no ?[31mgood"
    assert (answer := master.ask(0, heard=1))["shard"] == 1 and not answer["discards"]


def test_a_pass_in_which_all_fail_is_the_last():
    master = Master(count=1, passes=9, max_failures=0)
    master.next(0)
    assert master.ask(0, failure="x")["hopeless"]
    assert (master.summary.current_pass, master.summary.finished) == (1, False)


@pytest.mark.parametrize(
    ("kind", "culprit", "processes", "discarded"),
    [
        ("failure", {"rank": 7}, 1, 1),
        ("failure", {"rank": 0}, 2, 1),
        ("failure", {"rank": 1}, 2, 0),
        ("failure", {"role": "ps"}, 1, 0),
        ("disruption", {}, 1, 0),
        ("resize", {}, 1, 0),
    ],
)
def test_only_a_trainers_own_failure_counts_against_its_shard(kind, culprit, processes, discarded):
    master = Master(JOB.with_role("worker", processes=processes), count=1, max_failures=0)
    master.next(0)
    master.restart(0, kind, **culprit)
    assert (master.summary.discarded, master.next(1)) == (discarded, "over" if discarded else 0)


def test_an_earlier_round_or_turn_gets_nothing_and_completes_nothing():
    master = Master()
    master.next(0)
    before = master.trainer_id(0)
    master.restart(0, "disruption")
    stored = master.book.dump()
    for trainer_id in (
        before,
        master.trainer_id(1)._replace(round=0),
        TrainerId("worker", 9, 1, 0, 0),
    ):
        assert (
            master.ask(0, trainer_id=trainer_id)
            == master.ask(0, trainer_id=trainer_id, verb="save")
            == {}
        )
    assert master.book.dump() == stored


def test_one_trainer_at_a_time_is_chosen_to_save():
    master = Master(verb="save", seconds=10.0)

    def chosen(*order):
        return [index for index in order if master.ask(index)["chosen"]]

    assert chosen(1, 0, 2, 1) == [1, 1]
    master.crash()
    assert chosen(0, 2) == []
    master.now = 10
    assert chosen(2, 1) == [2]
    master.restart(2)
    assert chosen(0, 1, 2) == [0]


def test_other_data_and_too_many_queues_are_refused():
    master = Master()
    master.next(0)
    for change, said in [
        ({"count": 4}, "this trainer has 4;"),
        ({"digest": "e"}, "3 different shards"),
    ]:
        with pytest.raises(PacelineError, match=said):
            master.ask(1, **change)
    with pytest.raises(PacelineError, match="use passes"):
        for number in range(MAX_QUEUES):
            master.ask(0, name=f"epoch-{number}")


def test_the_record_fits_a_config_map_whatever_the_trainers_do():
    master = Master(count=2**53)
    for queue in range(MAX_QUEUES):
        for _ in range(400):
            master.ask(0, name=f"{queue:040}", failure='"' * 1000)
    for holder in range(MAX_OPEN_SHARDS + 100):
        answer = master.ask(0, name=f"{0:040}", holder=f"{holder:040}")
    assert "shard" not in answer
    assert len(json.dumps(master.book.dump(), separators=(",", ":"))) < 900_000


@pytest.mark.parametrize("seed", range(40))
def test_through_any_faults_each_shard_is_settled_once_in_each_pass(seed):
    chance = random.Random(seed)
    master = Master(count=chance.randint(4, 12), passes=3, max_failures=chance.randint(2, 4))
    in_hand, done, discards, over = {}, Counter(), {}, set()
    while len(over) < 4:
        index, event = chance.randrange(4), chance.random()
        queue = master.book.queues.get("default")
        # The successor of the trainer that did the very last shard would do that shard again.
        if event < 0.08 and not (queue and queue.finisher == master.trainer_id(index)):
            master.restart(index, chance.choice(["failure", "disruption"]))
            in_hand.pop(index, None)
        elif event < 0.16:
            master.now += 100
        elif event < 0.24:
            master.crash()
        else:
            failure = "bad" if event < 0.4 else None
            for lost in [True] * chance.randrange(2) + [False]:  # answers
                answer = master.ask(index, failure=failure, heed=not lost)
            if (shard := in_hand.pop(index, None)) and not (failure or answer["refused"]):
                done[shard] += 1
            if "shard" in answer:
                in_hand[index] = answer["pass"], answer["shard"]
            discards |= {d["number"]: (d["in_pass"], d["shard"]) for d in answer["discards"]}
            over |= {index} if answer.get("over") else set()
    wanted = {(number, shard): 1 for number in (1, 2, 3) for shard in range(master.summary.total)}
    assert done + Counter(discards.values()) == wanted


class Shelf:
    """Records whose writes take a moment, and can be made to fail."""

    seconds_between_writes = 60

    def __init__(self, stored=None):
        self.stored, self.writes, self.broken = stored, 0, False

    async def load(self, name):
        return self.stored

    async def save(self, name, body):
        await asyncio.sleep(0)
        if self.broken:
            raise PacelineError("the disk is full")
        self.stored, self.writes = body, self.writes + 1


def asker(shelf):
    recorder = ShardRecorder(shelf, lambda: None)
    recorder.after_store(StatusChange(JOB, None, RUNNING, RUNNING, [], 0))

    def ask(holder, body=None, **fields):
        body = body or TERMS | {"count": 100, "holder": str(holder)} | fields
        question = {"id": 1, "topic": "shards", "rank": 0, "round": 1, "body": body}
        return recorder.answer(Sender(("worker", 0), 1), question)

    return ask


def test_answers_wait_for_their_write_and_share_it():
    async def scenario():
        async def checked(holder):
            answer = await ask(holder)
            assert str(holder) in shelf.stored["queues"]["default"]["leases"]
            return answer["shard"]

        ask = asker(shelf := Shelf())
        assert sorted(await asyncio.gather(*map(checked, range(50)))) == list(range(50))
        assert shelf.writes == 1

    asyncio.run(scenario())


def test_what_could_not_be_stored_is_neither_told_nor_kept():
    async def scenario():
        ask = asker(shelf := Shelf())
        await ask("a")
        shelf.broken = True
        answers = await asyncio.gather(ask("a", ticket=1), ask("b"))
        assert [list(answer) for answer in answers] == [["trouble"]] * 2
        shelf.broken = False
        assert ((answer := await ask("b"))["shard"], answer["step"]) == (1, 0)

    asyncio.run(scenario())


@pytest.mark.parametrize(
    "body",
    [["next"], {"verb": "next"}]
    + [
        TERMS | {"holder": "a"} | wrong
        for wrong in [
            {"verb": "steal"},
            {"count": 0},
            {"count": "3"},
            {"timeout": float("nan")},
            {"holder": "x" * 41},
            {"name": "a\nb"},
            {"failure": 5},
        ]
    ],
)
def test_a_malformed_question_is_refused_and_stores_nothing(body):
    with pytest.raises(PacelineError, match="the shard queue cannot take"):
        asyncio.run(asker(shelf := Shelf())("a", body))
    assert shelf.stored is None


def test_a_newer_record_is_left_alone():
    with pytest.raises(PacelineError, match="from a newer Paceline"):
        asyncio.run(asker(shelf := Shelf({"version": 2}))("a"))
    assert shelf.stored == {"version": 2}


def next_round(master, kind="disruption"):
    incident = Incident(kind, "Error", "it died", master.status.round, role="worker", index=0)
    master.status = replace(master.status, round=master.status.round + 1, incident=incident)
    master.book.release_departed(master.job, master.status)
    master.crash()


@pytest.mark.parametrize(
    ("told", "expected"),
    [
        ({}, [0, 1, 2, 0, 1, 2]),
        ({"durable": True}, [2, 1]),
        ({"position": 2}, [2, 0, 1, 2]),
        ({"position": 6}, [2]),
    ],
)
def test_a_new_round_does_what_its_model_has_not_been_trained_on(told, expected):
    master = Master(passes=2)
    assert [master.next(0) for _ in range(5)] == [0, 1, 2, 0, 1]
    next_round(master)
    assert list(iter(lambda: master.next(0, **told), "over")) == expected


def test_the_position_is_before_the_first_shard_that_is_not_done():
    master = Master(count=5)
    assert [master.ask(i)["position"] for i in (0, 1, 1, 1, 0)] == [0, 0, 0, 0, 3]


def test_a_shard_keeps_its_failures_when_the_queue_starts_over():
    master = Master()
    for _ in range(2):
        assert [master.next(0), master.next(0)] == [0, 1]
        next_round(master, "failure")
    assert [master.next(0) for _ in range(3)] == [0, 2, "over"]


def test_a_model_that_started_over_does_not_replace_one_that_had_come_further():
    def chosen_after_each_shard():
        return [master.next(0) != "over" and master.ask(0, verb="save")["chosen"] for _ in "abc"]

    master = Master(count=9)
    assert chosen_after_each_shard() == [True, True, True]
    next_round(master)
    assert chosen_after_each_shard() == [False, False, True]


def test_a_trainer_without_a_shard_is_not_chosen_and_a_lost_savers_successor_gets_one():
    master = Master(count=2)
    assert [master.next(i) for i in (0, 0, 0, 1)] == [0, 1, "over", "over"]
    assert not master.ask(1, verb="save", trained=False)["chosen"]
    assert master.ask(0, verb="save")["chosen"]
    master.restart(0)
    assert [master.next(0), master.next(0)] == [1, "over"]
    assert master.ask(0, verb="save")["chosen"] and master.summary.done == 2


def test_a_record_that_names_no_round_goes_on():
    master = Master()
    next_round(master)
    assert [master.next(0), master.next(0)] == [0, 1]
    master.book.queues["default"].round = 0
    assert [master.next(0), master.next(0)] == [2, "over"]
