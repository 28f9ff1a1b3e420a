"""The benchmarks find a known pause in the step logs that each way of recovering writes."""

import pytest

from bench import step_log
from bench.step_log import Step


def lines(pid, numbers, begin, pace):
    return [Step(begin + at * pace, pid, 0, 1, number) for at, number in enumerate(numbers, 1)]


BEFORE = lines(1, range(1, 21), 0, 1)


def test_a_void_step_is_part_of_the_cost_and_the_slower_pace_is_not():
    void = lines(1, [20], 20, 1.25)
    log = BEFORE + void + lines(1, range(21, 40), 21.25, 2)
    assert step_log.pause_at_kill(log, 20.5) == pytest.approx((1.25, 1, 2))


def test_repeated_steps_are_part_of_the_cost():
    log = BEFORE + lines(2, range(11, 40), 25, 1)
    assert step_log.pause_at_kill(log, 20.5) == pytest.approx((15, 1, 1))


@pytest.mark.parametrize("first_number", [20, 21], ids=["void", "real"])
@pytest.mark.parametrize("pace", [0.5, 2])
def test_a_change_of_pace_is_no_pause(first_number, pace):
    later = lines(2, range(first_number, 40), 23 - pace * (21 - first_number), pace)
    assert step_log.pause_at_change(BEFORE + later, later[0]) == pytest.approx((3, 1, pace))


def test_a_wait_in_the_last_commit_of_the_old_group_is_part_of_the_pause():
    later = lines(1, range(22, 40), 25, 2)
    log = BEFORE + lines(1, [21], 24, 1) + later
    assert step_log.pause_at_change(log, later[0]) == pytest.approx((4, 1, 2))


def test_a_line_is_read_once_and_only_when_it_is_whole(tmp_path):
    reader, path = step_log.Reader(tmp_path), tmp_path / "steps.log"
    assert reader.new_steps() == []
    path.write_text("1.0 7 0 2 1\n2.0 7 0")
    assert reader.new_steps() == [Step(1.0, 7, 0, 2, 1)]
    path.write_text("1.0 7 0 2 1\n2.0 7 0 2 2\n")
    assert reader.new_steps() == [Step(2.0, 7, 0, 2, 2)]
