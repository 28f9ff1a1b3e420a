"""The states of a round's ranks must not reach the report of the next round."""

import asyncio
import contextlib
from unittest import mock

import pytest
from virtual_time import VirtualLoop

from paceline.supervisor.membership import MembershipRelay

PLACE = {"first_rank": 0, "world_size": 1, "group_rank": 0, "group_size": 1}


@pytest.mark.parametrize("has_next_round", [False, True])
def test_a_broken_collective_is_reported_later_unless_its_round_has_ended(has_next_round):
    reports = []

    async def scenario():
        relay, writer = (
            MembershipRelay("127.0.0.1", lambda ranks: reports.append(ranks)),
            mock.Mock(),
        )
        relay.begin({"round": 1, "verb": "run", "place": PLACE}, 1, [0])
        relay.on_state(writer, 0, 1, {"stage": "training"})
        relay.on_state(writer, 0, 1, {"stage": "training", "broken": True})
        if has_next_round:
            relay.on_order({"round": 2, "verb": "run", "place": PLACE})
        reports.clear()
        await asyncio.sleep(1)

    with contextlib.closing(VirtualLoop()) as loop:
        loop.run_until_complete(scenario())
    assert [ranks[0].broken for ranks in reports] == ([] if has_next_round else [True])
