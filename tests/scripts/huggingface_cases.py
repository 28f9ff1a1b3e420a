"""Stops runs of the Hugging Face Trainer at every step, and compares them with undisturbed ones.

Usage: huggingface_cases.py CASE...   It runs all in one process, or in one for each rank.
"""

import contextlib
import itertools
import json
import os
import signal
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from trainer_notes import Events, OwnStream, refused, restart
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

from paceline import train
from paceline.train import sigterm

ROWS = [{"input_ids": torch.full([3], at / 12)} for at in range(12)]
BACKEND = "gloo" if "WORLD_SIZE" in os.environ else None
folders = (f"case-{os.environ.get('WORLD_SIZE')}-{number}" for number in itertools.count())


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(3, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1)
        self.layers = torch.nn.Sequential(*layers)

    def forward(self, input_ids, return_loss=True):
        return {"loss": (self.layers(input_ids)[:, 0] - input_ids.sum(1)).square().mean()}


class Stream(torch.utils.data.IterableDataset):
    """It draws as it goes, as a shuffle buffer does, and dropout uses the same generator."""

    def __iter__(self):
        left = ROWS[:9]
        while left:
            yield left.pop(torch.randint(len(left), ()))


class WithOwnGenerator(torch.utils.data.Dataset):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, at):
        return {"input_ids": ROWS[at]["input_ids"] + torch.rand(3, generator=self.generator)}


def collate(rows):
    """It draws random numbers, as a collator that masks tokens does."""
    inputs = torch.stack([row["input_ids"] for row in rows])
    return {"input_ids": inputs + torch.randn(inputs.shape) / 10}


class Watcher(TrainerCallback):
    def __init__(self, stop_at, nan_at):
        self.stop_at, self.nan_at, self.events = stop_at, nan_at, Events()

    def on_train_begin(self, *_, **__):
        self.evaluations, self.phase = 0, "early"

    def on_step_end(self, args, state, control, model, **_):
        self.events.append(("step", state.global_step, model.layers[0].weight.sum().item()))
        self.events.append(self.phase)
        self.phase = "late"
        if state.global_step == self.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)
        if state.global_step == self.nan_at:
            model.layers[0].weight.data.fill_(float("nan"))

    def on_evaluate(self, args, state, control, metrics, **_):
        self.evaluations += 1
        self.events.append(("evaluated", state.global_step, metrics["eval_loss"], self.evaluations))


def run(folder, own=None, stop_at=None, nan_at=None, others=list, data=ROWS, **options):
    """With the callback if `own` has its arguments."""
    torch.manual_seed(0)
    usual = {"num_train_epochs": 2, "per_device_train_batch_size": 3, "learning_rate": 0.01}
    args = TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend=BACKEND,
        report_to=[],
        disable_tqdm=True,
        **{**usual, **options},
    )
    ours = [train.HuggingFaceCallback(args, **own)] if own is not None else []
    watcher = Watcher(stop_at, nan_at)
    data = data() if callable(data) else data
    collator = None if isinstance(data, Stream) else collate
    trainer = Trainer(Model(), args, collator, data, ROWS, callbacks=[*ours, watcher, *others()])
    trainer.remove_callback(transformers.PrinterCallback)
    with contextlib.suppress(SystemExit):
        trainer.train(resume_from_checkpoint=ours[0].checkpoint if ours else None)
    sigterm._received = False
    # If the garbage collector ended persistent workers, PyTorch would wait 5 s for each worker.
    for loader in trainer.accelerator._dataloaders:
        loader.base_dataloader._iterator = None
    trainer.events = watcher.events
    return trainer


def own_checkpoints(folder):
    return sorted(path.name for path in Path(folder).glob("checkpoint-*"))


WORKERS = {
    "dataloader_num_workers": 2,
    "dataloader_prefetch_factor": 1,
    "per_device_train_batch_size": 2,
}
CASES = {
    "workers": {**WORKERS, "max_steps": 7},
    "persistent": {**WORKERS, "dataloader_persistent_workers": True, "eval_strategy": "epoch"},
    "rotated": {"max_steps": 7, "save_steps": 2, "save_total_limit": 3, "eval_strategy": "epoch"},
    "accumulated": {"gradient_accumulation_steps": 3, "save_strategy": "no", "eval_on_start": True},
    "grouped": {"train_sampling_strategy": "group_by_length", "save_strategy": "epoch"},
    "stream": {"data": Stream(), "max_steps": 7, "eval_strategy": "epoch"},
    "own-generator": {"data": WithOwnGenerator},
    "own-in-worker": {**WORKERS, "data": WithOwnGenerator, "max_steps": 5},
    "own-stream": {"data": lambda: OwnStream(ROWS[:6]), "max_steps": 6},
    "persistent-stream": {
        **WORKERS,
        "data": lambda: OwnStream(ROWS[:2]),
        "dataloader_persistent_workers": True,
        "max_steps": 6,
    },
    "stopped-early": {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "save_total_limit": 1,
        "load_best_model_at_end": True,
        "others": lambda: [EarlyStoppingCallback(2, 99)],
    },
}


def resumes(name):
    plain, folder, events, step = next(folders), next(folders), [], 0
    expected = run(plain, **CASES[name])
    while step < expected.state.global_step:
        restart()
        trainer = run(folder, {}, stop_at=step + 1, **CASES[name])
        assert step < trainer.state.global_step <= step + 2
        events, step = events + trainer.events, trainer.state.global_step
    restart()
    finished = run(folder, {}, **CASES[name])
    assert events == expected.events and not finished.events, (events, expected.events)
    assert torch.equal(finished.model.layers[0].weight, expected.model.layers[0].weight)
    assert own_checkpoints(folder) == own_checkpoints(plain)
    assert len(list(Path(folder).glob("_checkpoint-*"))) <= 2


def not_a_number():
    folder = next(folders)
    run(folder, {"every": 999}, nan_at=3, save_steps=2, save_total_limit=1)
    assert own_checkpoints(folder) == ["checkpoint-2", "checkpoint-8"]
    assert load_file(f"{folder}/checkpoint-2/model.safetensors")["layers.0.weight"].isfinite().all()
    restart()
    assert run(folder, {}, save_steps=2).events[0][1] == 3


def other_experiments():
    folder, plain = next(folders), next(folders)
    run(folder, {})
    run(plain)
    restart()  # as in a retry, whose first fold is done already
    assert not run(folder, {}).events
    for where, changes, words in [
        (folder, {"learning_rate": 0.5}, "learning_rate was 0.01 and is now 0.5"),
        (plain, {"learning_rate": 0.5}, "learning_rate was 0.01 and is now 0.5"),
        (folder, {"data": ROWS[::-1]}, "data.content"),
        (folder, {}, "the next fold or trial"),
    ]:
        with refused(words):
            run(where, {}, **changes)
    longer = run(folder, {"accept_changes": True}, learning_rate=0.5, num_train_epochs=3)
    assert longer.events[0][1] == 9 and longer.lr_scheduler.base_lrs[0] == 0.5


def uneven_batch():
    """For two ranks, after a run of one."""
    with refused("its global batch of 3 cannot be split evenly"):
        run("single", {})
    assert json.loads(Path("single/_checkpoint-2/paceline.json").read_text())["batch"] == 3


def single():
    run("single", {}, stop_at=2)


transformers.logging.set_verbosity_error()
for case in sys.argv[1:] or [*CASES, "not_a_number", "other_experiments", "single"]:
    resumes(case) if case in CASES else globals()[case]()
    print("passed", case, flush=True)
