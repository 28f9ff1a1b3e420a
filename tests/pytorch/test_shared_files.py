"""The set-up of a joiner or a spare is stopped before it damages a file that other ranks use."""

import os
import shutil
import subprocess
from pathlib import Path

import forked_ranks
import numpy as np
import pytest
import torch

from paceline.supervisor.inside.warm.patches import PatchDetector
from paceline.train.in_place import shared_files

FILES = ("train.npy", "log-2.txt", "state/step-1", "images/0.png")


class Refused(BaseException):
    pass


def refuse(sentence):
    raise Refused(sentence)


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    """Runs code under a guard, in a fork because an audit hook stays. Returns the refusal."""
    monkeypatch.chdir(tmp_path)
    for path in map(Path, FILES):
        path.parent.mkdir(exist_ok=True)
        path.write_text("data")
    os.symlink("train.npy", "link")

    def attempt(code, **options):
        def live(_):
            end = shared_files.guard([str(tmp_path / "train.npy")], ["state"], refuse, **options)
            modules = {each.__name__: each for each in (os, shutil, subprocess, torch, np)}
            try:
                return exec(code, {**modules, "end": end})
            except Refused as refusal:
                return str(refusal)

        return forked_ranks.results(live)[0]

    return attempt


@pytest.mark.parametrize(
    ("code", "is_spare"),
    [
        ("numpy.save('train.npy', [1])", False),
        ("numpy.memmap('train.npy', mode='w+', shape=1)", False),
        ("torch.save(1, 'train.npy')", False),
        ("open('link', 'r+').write('new')", False),
        ("os.truncate('train.npy', 0)", False),
        ("os.remove('train.npy')", False),
        ("open('new', 'w'); os.replace('new', 'train.npy')", False),
        ("os.unlink('step-1', dir_fd=os.open('state', os.O_RDONLY))", False),
        ("shutil.rmtree('images/', ignore_errors=True)", False),
        ("os.rename('images', 'old')", False),
        ("subprocess.run(['rm', '-rf', 'images'])", False),
        ("open('log-2.txt', 'w')", True),
        ("os.remove('log-2.txt')", True),
    ],
)
def test_damage_is_refused_before_it_happens(attempt, code, is_spare):
    assert "the script's set-up would" in attempt(code, every_file=is_spare)
    assert {Path(name).read_text() for name in FILES} == {"data"}


def test_an_ordinary_setup_runs(attempt):
    code = """
open('log-2.txt', 'a'), open('train.npy'), numpy.memmap('train.npy'), open(os.devnull, 'w')
os.makedirs('state', exist_ok=True), os.makedirs('scratch/inner')
torch.save(1, 'scratch/inner/a'), torch.save(2, 'scratch/inner/a'), shutil.rmtree('scratch')
open('state/own', 'w'), os.remove('state/own'), shutil.rmtree('absent', ignore_errors=True)
"""
    assert attempt(code, every_file=True) is None
    assert attempt("open('log-2.txt', 'w'); end(); torch.save(1, 'train.npy')") is None
    assert torch.load("train.npy") == 1


def test_a_member_lists_what_it_reads_or_has_mapped(tmp_path):
    for name in ("read", "mapped file", "log"):
        (tmp_path / name).write_text("data")
    mapped = torch.from_file(str(tmp_path / "mapped file"), size=1)
    with open(tmp_path / "read"), open(tmp_path / "log", "a+"):
        found = shared_files.in_use()
    del mapped
    assert [Path(each).name for each in found if str(tmp_path) in each] == ["mapped file", "read"]
    assert not [each for each in found if each.endswith(".so")]


def test_the_guard_does_not_count_as_a_patch_that_prevents_a_warm_import():
    def live(_):
        detector = PatchDetector()
        detector.add({"torch.serialization": torch.serialization})
        end = shared_files.guard([], [], pytest.fail)
        found = detector.patches()
        end()
        return [each.name for each in found + detector.patches()]

    assert forked_ranks.results(live) == [[]]
