"""Resumes Lightning and Hugging Face directories that an earlier release has written.

Usage: trainers_upgrade.py SOURCE   That is the release's src folder.
"""

import contextlib
import os
import signal
import sys

import lightning
import torch
import transformers

ROWS = [{"input_ids": torch.full([3], at / 12)} for at in range(12)]


class Model(lightning.LightningModule):
    def __init__(self, stop_at):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self._stop_at, self._steps = torch.nn.Linear(3, 1), stop_at, 0

    def forward(self, input_ids):
        self._steps += 1
        if self._steps == self._stop_at:
            os.kill(os.getpid(), signal.SIGTERM)
        return {"loss": (self.layer(input_ids) - 1).square().mean()}

    def training_step(self, batch):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def with_lightning(train, model, folder):
    own = [train.LightningCallback(folder)]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=own, **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(ROWS, 3))


def with_hugging_face(train, model, folder):
    args = transformers.TrainingArguments(
        folder, use_cpu=True, report_to=[], per_device_train_batch_size=3, learning_rate=0.01
    )
    own = train.HuggingFaceCallback(args)
    trainer = transformers.Trainer(model, args, train_dataset=ROWS, callbacks=[own])
    trainer.train(resume_from_checkpoint=own.checkpoint)


def run(fit, folder, stop_at=None):
    from paceline import train

    model = Model(stop_at)
    with contextlib.suppress(SystemExit):
        fit(train, model, f"{fit.__name__}-{folder}")
    return model._steps, model.layer.weight.tolist()


# In forks, so that the frameworks are imported once, and each process has only one Paceline.
transformers.Trainer  # noqa: B018
CASES = [(fit, stop_at) for fit in (with_lightning, with_hugging_face) for stop_at in (4, 6)]
for fit, stop_at in CASES:
    if not (pid := os.fork()):
        sys.path.insert(0, sys.argv[1])
        run(fit, stop_at, stop_at)
        os._exit(not sys.modules["paceline"].__file__.startswith(sys.argv[1]))
    assert os.waitpid(pid, 0)[1] == 0
for fit, stop_at in CASES:
    steps, weights = run(fit, stop_at)
    assert 0 < steps <= 12 - stop_at + 1, steps
    assert (12, weights) == run(fit, f"calm-{stop_at}")
    print("passed", fit.__name__, stop_at)
