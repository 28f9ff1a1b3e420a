"""How keepState finds each training, and what a rank saves at a fault."""

import os

import pytest
import torch

from paceline.train.keep_state import choose
from paceline.train.peers import Peers
from paceline.train.saving import at_fault
from paceline.train.saving.journal import Entry, Journal


@pytest.mark.parametrize(
    ("job", "calls", "expected"),
    [
        ("job", [("a", ""), ("b", "")], [1, 2]),
        ("job", [("b", "own-checkpoint")], [2]),  # the script skips what has finished
        ("job", [("c", ""), ("d", "")], [3, 2]),  # each has a time in its settings
        ("job", [("a", ""), ("a", "")], [1, 2]),
        ("next", [("longer", ""), ("b", ""), ("c", "")], [1, 2, 3]),
        ("next", [("a", "older-checkpoint")], [3]),
    ],
)
def test_a_later_start_finds_its_trainings(job, calls, expected):
    trainings = {}
    trainings[choose(trainings, "a", "", "job", 1)]["finished"] = True
    choose(trainings, "b", "", "job", 1)
    found = [choose(trainings, *call, job, 2) for call in calls]
    assert found == [f"training-{number}" for number in expected]


def test_a_journal_stays_small_and_has_only_whole_entries(tmp_path):
    journal = Journal(tmp_path, Peers())
    for serial in range(200):
        journal.write(entry := Entry(serial, 0, os.urandom(1000), b""))
        found = journal.read(0)
        assert found[max(found)] == entry and found.keys() >= set(range(serial + 1)[-6:])
    (file,) = (tmp_path / "journal").iterdir()
    assert file.stat().st_size < 30_000
    os.truncate(file, file.read_bytes().index(entry.state) + 1)
    assert max(journal.read(0)) == 198
    journal.close(remove=True)


@pytest.mark.parametrize(
    ("serial", "history", "is_used"),
    [(10, 8, True), (9, 7, True), (9, 8, False), (8, 7, False), (11, 7, False)],
)
def test_an_entry_from_before_the_backward_pass_needs_the_same_history(serial, history, is_used):
    step = at_fault._Step(5, Entry(10, 7, b"", b""), 9, [], [])
    entry = Entry(serial, history, b"", b"")
    assert at_fault._match(step, {serial: entry}) == (entry if is_used else None)


@pytest.mark.parametrize(("first_change", "saved"), [(1, [(9, 9.0)]), (8, [])])
def test_a_step_is_saved_with_its_own_buffers_or_not_at_all(
    tmp_path, monkeypatch, first_change, saved
):
    """A buffer that starts to change after the last scan is in no entry."""
    monkeypatch.setattr(at_fault, "_SCAN_SHARE", 1e-12)
    model, written = torch.nn.Linear(1, 1), []
    model.register_buffer("step", torch.zeros(()))
    faults = at_fault.FaultSaver(tuple, dict, lambda step, _: written.append((step, model.step)))
    faults.start(tmp_path, Peers(), model, [])
    for step in range(1, 11):
        model.step.fill_(step if step >= first_change else 0)
        if step < 10:
            faults.before_update()
            faults.note_step(step, [])
    faults.on_exception(OSError())
    assert written == saved and model.step == 10
