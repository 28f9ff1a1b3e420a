"""Runs `stock_trainers` with keepState through faults, and compares it with undisturbed runs.

Usage: keep_state_cases.py KIND CASE...   Each round is a fork for each rank.
"""

import contextlib
import functools
import gc
import importlib
import json
import logging
import os
import signal
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import forked_ranks
import stock_trainers
import torch

from paceline import train
from paceline.supervisor.inside.startup import after_import, trainer_hooks
from paceline.train.saving import at_fault

KIND = sys.argv[1]
IS_HF = KIND == "transformers"
after_import.install(trainer_hooks.HOOKS)
for name in ["trainer_seq2seq"] if IS_HF else ["callbacks"]:
    importlib.import_module(f"{KIND}.{name}")
if KIND == "pytorch_lightning":  # whose Trainer then gets a callback of the other package
    importlib.import_module("lightning.pytorch")
importlib.import_module(f"paceline.train.{'huggingface' if IS_HF else 'lightning'}.keep_state")
at_fault._CHEAP_SECONDS = 60  # or a busy machine would make a rank skip its journal
gc.freeze()


def run_round(number, size=2, job="job", directory="kept", before=lambda rank: None, **options):
    def env(rank):
        numbers = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "PACELINE_ROUND": number}
        numbers |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": 1}
        names = {"TORCHELASTIC_RUN_ID": job, "MASTER_ADDR": "127.0.0.1"}
        names |= {"PACELINE_KEEP_STATE": directory, "PACELINE_MEMORY": os.path.abspath("memory")}
        return {name: str(value) for name, value in (numbers | names).items()} | SWITCHES

    def live(rank):
        before(rank)
        return stock_trainers.run(KIND, **options)

    return forked_ranks.run(live, size, env)


def batches(round_=None):
    lines = [json.loads(line) for line in Path("batches").read_text().splitlines()]
    return [line[1:] for line in lines if round_ in (None, line[0])]


def own_files():
    return sorted(str(path) for path in Path().glob("own-*/**/*"))


@functools.cache
def undisturbed(**options):
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        return results(run_round(1, directory="", **options)), batches(), own_files()


def results(ended):
    assert not any(each.code for each in ended), "\n".join(each.said for each in ended)
    return [each.result for each in ended]


def check_result(ended, **options):
    expected, _, files = undisturbed(**options)
    found = results(ended)
    # With three ranks, DDP adds the gradients in another order in a process's first step.
    exactly = {"rtol": 0, "atol": 0} if len(found) < 3 else {"rtol": 0, "atol": 0.05}
    torch.testing.assert_close(found[0], expected[0], **exactly)
    torch.testing.assert_close(found[-1].get("sums", 0), expected[-1].get("sums", 0), **exactly)
    assert own_files() == files, own_files()


def through(faults, **options):
    """Each fault is a rank, a place, a step, a signal, and the step at which the run resumes."""
    first, said, kept = 1, "", []
    for number, fault in enumerate([*faults, None], 1):
        if fault:
            Path("fault").write_text(json.dumps(fault[:4]))
        ended = run_round(number, **options)
        steps = [step for _, step, _ in batches(number)]
        assert steps[0] == first, (number, steps, said, ended[0].said)
        first, said = (fault[4] + 1, [each.said for each in ended]) if fault else (999, "")
        kept += [line for line in batches(number) if line[1] < first]
    check_result(ended, **options)
    assert sorted(kept) == sorted(undisturbed(**options)[1])


def killed():
    """An epoch has 9 steps."""
    through(
        [
            (0, "forward", 4, "SIGKILL", 3),
            (1, "update", 6, "SIGKILL", 6),  # only the survivor finishes that step
            (1, "evaluation", 9, "SIGKILL", 8),
            (1, "forward", 10, "SIGKILL", 9),
            (0, "update", 13, "SIGKILL", 13),
            (1, "forward", 17, "", 16),
        ]
    )
    if not IS_HF:
        saved = torch.load("own-0/last.ckpt", weights_only=False)["callbacks"]
        assert [key.partition("{")[0] for key in saved] == ["ModelCheckpoint"]


def accumulated():
    through([(0, "forward", 4, "SIGKILL", 3), (1, "update", 8, "SIGKILL", 8)], accumulate=2)


def workers():
    through([(0, "forward", 5, "SIGKILL", 4), (1, "update", 13, "SIGKILL", 13)], workers=1)


def three_ranks():
    through([(0, "forward", 4, "SIGKILL", 3), (2, "update", 10, "SIGKILL", 10)], size=3)


def alone():
    through([(0, "forward", 7, "", 6)], size=1)


def own_resume():
    """The script's own checkpoint is of step 9."""
    through([(1, "forward", 14, "SIGKILL", 13)], resumes=True)


def hung():
    """Rank 1 does what the supervisor does: it sends SIGTERM, and SIGKILL after the save."""

    def supervise():
        while not Path("had-fault").exists():
            time.sleep(0.02)
        os.kill(os.getpid(), signal.SIGTERM)
        deadline = time.monotonic() + 20
        while "interrupted" not in Path(sys.stderr.name).read_text():
            if time.monotonic() > deadline:
                break
            time.sleep(0.02)
        os.kill(int(Path("pid").read_text()), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

    def before(rank):
        if rank:
            threading.Thread(target=supervise, daemon=True).start()
        else:
            Path("pid").write_text(str(os.getpid()))

    Path("fault").write_text(json.dumps([0, "forward", 6, "SIGSTOP"]))
    run_round(1, before=before)
    check_result(run_round(2))
    assert batches(2)[0][1] == 6


def two_trainings():
    def fail_in_second(model):
        seen.append(1)
        if len(seen) == 18 + 5 and os.environ["RANK"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)

    seen = []
    run_round(1, stages=2, hook=fail_in_second)
    check_result(run_round(2, stages=2), stages=2)
    assert [step for rank, step, _ in batches(2) if rank] == list(range(5, 19))
    results(run_round(1, job="next", stages=2))
    assert len(batches(1)) <= 2 * (18 + 5)  # the next job finds both finished


def resized():
    """One rank continues with the global batch of two."""
    Path("fault").write_text(json.dumps([0, "forward", 6, "SIGKILL"]))
    run_round(1)
    results(run_round(2, size=1))
    kept = [line for line in batches(1) if line[1] < 6] + batches(2)
    assert {step for _, step, _ in batches(2)} == set(range(6, 19))
    assert sorted(at for *_, ids in kept for at in ids) == sorted([*range(36)] * 2)


def change_weights(model):
    """As the average of the weights in MoCo does. PyTorch does not count this as a change."""
    model.layers[0].weight.data.mul_(0.99)


def changed_weights():
    Path("fault").write_text(json.dumps([0, "forward", 6, "SIGKILL"]))
    said = "".join(each.said for each in run_round(1, hook=change_weights))
    assert "changes weights outside the optimizer's step" in said and "interrupted" not in said
    check_result(run_round(2, hook=change_weights), hook=change_weights)


def own_callback():
    own = train.HuggingFaceCallback if IS_HF else train.LightningCallback("saved")
    ended = run_round(1, size=1, callbacks=[own])
    assert results(ended) and "keepState is not used" in ended[0].said
    assert not Path("kept").exists()


logging.disable(logging.WARNING)
warnings.simplefilter("ignore")
SWITCHES = {k: v for k, v in os.environ.items() if k == "PACELINE_SAVE_AT_FAULT"}
for case in sys.argv[2:]:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.mkdir("memory", 0o700)
        globals()[case]()
    print("passed", case, flush=True)
