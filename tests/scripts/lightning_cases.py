"""Stops Lightning fits at every step, and compares each resumed fit with an undisturbed one.

Usage: lightning_cases.py CASE...   It runs all in one process, or in one for each rank.
"""

import contextlib
import itertools
import logging
import math
import os
import random
import signal
import sys
import warnings
from pathlib import Path
from unittest import mock

import lightning
import torch
import torchmetrics
from lightning.pytorch import callbacks
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset
from trainer_notes import Events, OwnStream, refused, restart

from paceline import train
from paceline.train import loaders, sigterm
from paceline.train.lightning import data as position

RANKS = int(os.environ.get("WORLD_SIZE", 1))
ROWS = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
folders = (f"case-{RANKS}-{number}" for number in itertools.count())


class Augmented(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, at):
        return (ROWS[at] + torch.randn(3) / 10 + random.random() / 10,)


class Stream(IterableDataset):
    """It draws as it goes, as a shuffle buffer does, and dropout uses the same generator."""

    def __iter__(self):
        left = list(ROWS)
        while left:
            yield (left.pop(torch.randint(len(left), ())),)


class WithOwnGenerator(Augmented):
    def __init__(self):
        self._generator = random.Random(0)

    def __getitem__(self, at):
        return (ROWS[at] + self._generator.random(),)


class Stateful:
    def __init__(self):
        self.epoch = self.at = 0

    def __iter__(self):
        while self.at < 4:
            self.at += 1
            yield (ROWS[self.epoch + self.at :][:3],)
        self.epoch, self.at = self.epoch + 1, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Model(lightning.LightningModule):
    def __init__(self, loader, stop_at=None, scheduler=None, lr=0.05):
        super().__init__()
        self.save_hyperparameters("lr")
        layers = torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.2)
        self.layers = torch.nn.Sequential(*layers, torch.nn.Linear(4, 1))
        self.register_buffer("epochs_begun", torch.zeros(()))
        self.mean, self.losses, self.best_loss = torchmetrics.MeanMetric(), [], math.inf
        self._loader, self._stop_at, self._scheduler, self.events = (
            loader,
            stop_at,
            scheduler,
            Events(),
        )

    def train_dataloader(self):
        return self._loader()

    def val_dataloader(self):
        return DataLoader(TensorDataset(ROWS), 6)

    def loss(self, batch):
        return (self.layers(batch[0])[:, 0] - batch[0].sum(1)).square().mean()

    def on_train_epoch_start(self):
        self.epochs_begun += 1

    def training_step(self, batch):
        if self.global_step + 1 == self._stop_at:
            os.kill(os.getpid(), signal.SIGTERM)
        loss = self.loss(batch)
        self.events.append(("batch", self.global_step, batch[0].sum().item()))
        self.mean.update(loss.detach())
        self.losses.append(loss)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", loss := self.loss(batch), sync_dist=True)
        if not self.trainer.sanity_checking:
            self.events.append(("validated", self.global_step, loss.item()))

    def on_train_epoch_end(self):
        logged = self.trainer.callback_metrics["loss"].item()
        self.events.append(("epoch", self.global_step, logged, self.mean.compute().item()))
        self.mean.reset()
        self.best_loss = min(self.best_loss, torch.stack(self.losses).mean().item())
        self.events.append(("best", self.best_loss, len(self.losses)))
        self.losses.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.hparams.lr, momentum=0.5)
        if not self._scheduler:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": self._scheduler(optimizer, self.trainer)}


class TwoOptimizers(Model):
    """The second optimizer accumulates over two of the first one's steps."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers()[: 1 + batch_idx % 2]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.layers[at].parameters(), lr=0.05) for at in (0, 3)]


class PersistentValidation(Model):
    def val_dataloader(self):
        return DataLoader(Augmented(), 3, num_workers=1, persistent_workers=True)


class Phased(Model):
    """It freezes a layer once, and its validation data has its own generator."""

    phase, is_frozen = "whole", False

    def val_dataloader(self):
        return DataLoader(WithOwnGenerator(), 6)

    def on_train_batch_end(self, *_):
        self.events.append((self.phase, self.is_frozen))
        if self.global_step == 2:
            self.phase, self.is_frozen = "head", True
            self.layers[0].requires_grad_(False)
            self.layers[2].p = 0.5


def shuffled(data=None, size=3, **options):
    return lambda: DataLoader(data or TensorDataset(ROWS), size, shuffle=True, **options)


def ours():
    return DataLoader(TensorDataset(ROWS), batch_sampler=train.Sampler(ROWS, 4))


def plateau(optimizer, _):
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
    return {"scheduler": scheduler, "monitor": "loss"}


def one_cycle(optimizer, trainer):
    steps = trainer.estimated_stepping_batches
    return {"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.05, steps), "interval": "step"}


def averaging():
    return [callbacks.WeightAveraging(avg_fn=swa_utils.get_ema_avg_fn(0.9))]


CASES = {
    "shuffled": {"val_check_interval": 2, "scheduler": plateau},
    "averaged": {"others": averaging, "scheduler": one_cycle},
    "averaged-first": {"others": averaging, "order": -1, "max_steps": 6},
    "accumulated": {"accumulate_grad_batches": 3, "scheduler": one_cycle, "val_check_interval": 1},
    "stopped-early": {
        "max_epochs": 9,
        "others": lambda: [callbacks.EarlyStopping("val_loss", min_delta=99, patience=1)],
    },
    "swa": {"max_epochs": 3, "others": lambda: [callbacks.StochasticWeightAveraging(0.01, 2, 2)]},
    "scheduled": {
        "others": lambda: [callbacks.GradientAccumulationScheduler({1: 2})],
        "scheduler": lambda optimizer, _: lr_scheduler.StepLR(optimizer, 1, 0.5),
        "reload_dataloaders_every_n_epochs": 1,
    },
    "augmented": {"loader": shuffled(Augmented())},
    "workers": {"loader": shuffled(Augmented(), 2, num_workers=2, prefetch_factor=1)},
    "workers-again": {"loader": shuffled(Augmented(), num_workers=1), "max_epochs": 1},
    "persistent": {
        "loader": shuffled(
            Augmented(), 2, num_workers=2, prefetch_factor=1, persistent_workers=True
        ),
        "kind": PersistentValidation,
        "limit_train_batches": 4,
        "max_epochs": 3,
    },
    "own-generator": {"loader": lambda: shuffled(WithOwnGenerator())(), "kind": Phased},
    "own-in-worker": {
        "loader": shuffled(
            WithOwnGenerator(), num_workers=1, prefetch_factor=1, persistent_workers=True
        )
    },
    "own-stream": {"loader": lambda: DataLoader(OwnStream([*zip(ROWS)][:6]), 3), "max_epochs": 3},
    "persistent-stream": {
        "loader": lambda: DataLoader(
            OwnStream([*zip(ROWS)][:3]), 3, num_workers=2, persistent_workers=True
        ),
        "max_epochs": 3,
    },
    "generator": {"loader": lambda: shuffled(generator=torch.Generator().manual_seed(1))()},
    "stream": {"loader": lambda: DataLoader(Stream(), 3)},
    "two-optimizers": {"kind": TwoOptimizers},
    "stateful": {"loader": Stateful},
    "sampler": {"loader": ours, "use_distributed_sampler": False},
}


def fit(folder, loader=None, stop_at=None, scheduler=None, others=list, order=1, **options):
    lightning.seed_everything(0, verbose=False)
    model = options.pop("kind", Model)(
        loader or shuffled(), stop_at, scheduler, options.pop("lr", 0.05)
    )
    ckpt_path, accept = options.pop("ckpt_path", None), options.pop("accept", False)
    own = [train.LightningCallback(folder, accept_changes=accept)] if folder else []
    trainer = lightning.Trainer(
        **({"strategy": "ddp"} if RANKS > 1 else {}),
        **{"max_epochs": 2, "logger": False, "enable_checkpointing": False, **options},
        devices=RANKS,
        accelerator="cpu",
        callbacks=[*own, *others()][::order],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with contextlib.suppress(SystemExit):
        trainer.fit(model, ckpt_path=ckpt_path)
    sigterm._received = False
    return model


def same_weights(model, other):
    pairs = zip(model.state_dict().values(), other.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def resumes(name):
    """One run is stopped after each step. Several ranks notice a stop a few steps later."""
    # An epoch that has run for long is not loaded again.
    position._RELOAD_SECONDS = math.inf if name == "workers-again" else -1
    # Only the callback moves a Sampler on.
    expected = fit(next(folders) if name == "sampler" else None, **CASES[name])
    folder, events = next(folders), []
    rounds = step = 0
    while step < expected.trainer.global_step:
        restart()
        model = fit(folder, stop_at=step + 1, **CASES[name])
        assert model.trainer.global_step > step, events
        events += model.events
        rounds, step = rounds + 1, model.trainer.global_step
    restart()
    finished = fit(folder, **CASES[name])
    assert events + finished.events == expected.events, (events, expected.events)
    assert rounds > 1 and not finished.events and same_weights(finished, expected)
    assert finished.trainer.callback_metrics == expected.trainer.callback_metrics


def other_experiments():
    folder = next(folders)
    os.environ |= {"PACELINE_ROUND": "1", "TORCHELASTIC_RUN_ID": "job"}
    first = fit(folder, shuffled(Subset(TensorDataset(ROWS), range(6))))
    restart()  # as in a retry, whose first fold is done already
    assert not fit(folder, first._loader).events
    written = sorted(Path(folder).glob("step-*"))
    for changes, named in [
        ({"loader": shuffled(Subset(TensorDataset(ROWS), range(6, 12)))}, "loader.content"),
        ({"lr": 0.5}, "model.lr was 0.05 and is now 0.5"),
        ({"loader": first._loader}, "the next fold or trial"),
    ]:
        with refused(named):
            fit(folder, **changes)
    assert sorted(Path(folder).glob("step-*")) == written
    longer = fit(folder, first._loader, lr=0.01, max_epochs=3, accept=True)
    assert longer.events[0][1] == first.trainer.global_step
    assert math.isclose(longer.trainer.optimizers[0].param_groups[0]["lr"], 0.01)
    del os.environ["PACELINE_ROUND"]


def unrecorded_stream():
    folder, stream = next(folders), CASES["stream"]
    with mock.patch.object(loaders, "_MAX_RECORDED", 1):
        fit(folder, stop_at=2, **stream)
        with refused("it draws from a global random generator that training also uses"):
            fit(folder, **stream)
        assert fit(folder, accept=True, **stream).events[0][1] == 2


def longer_run():
    folder = next(folders)
    fit(folder, others=averaging, max_epochs=1)
    restart()
    assert same_weights(fit(folder, others=averaging), fit(None, others=averaging))


def second_trainer():
    """A number that the module keeps for itself is no setting of the second fit."""
    folder = next(folders)
    model = Model(shuffled())
    model.best = 9.0
    fit(folder, kind=lambda *_: model, max_epochs=1)
    model.best = 1.0
    assert fit(folder, kind=lambda *_: model).trainer.global_step == 8


def explicit_checkpoint():
    folder = next(folders)
    fit(None, lr=0.01, max_epochs=1).trainer.save_checkpoint("good.ckpt")
    expected = fit(None, ckpt_path="good.ckpt", max_epochs=3)
    fit(folder, max_epochs=3)
    stopped = fit(folder, ckpt_path="good.ckpt", max_epochs=3, stop_at=6)
    restart()
    resumed = fit(folder, ckpt_path="good.ckpt", max_epochs=3)
    assert stopped.events + resumed.events == expected.events and same_weights(resumed, expected)


def best_model():
    """Each round has a logger's directory of its own, and the first epoch stays the best."""

    def run(**options):
        restart()
        return fit(
            folder,
            others=lambda: [callbacks.ModelCheckpoint(monitor="epoch", mode="min")],
            enable_checkpointing=True,
            logger=lightning.pytorch.loggers.CSVLogger("logs"),
            **options,
        ).trainer.checkpoint_callback.best_model_path

    folder = next(folders)
    assert run(stop_at=5) == run() and "epoch=0" in run()


logging.disable(logging.WARNING)
warnings.simplefilter("ignore")
OTHERS = ["other_experiments", "longer_run", "second_trainer", "explicit_checkpoint", "best_model"]
OTHERS += ["unrecorded_stream"]
for case in sys.argv[1:] or [*CASES, *OTHERS]:
    resumes(case) if case in CASES else globals()[case]()
    print("passed", case, flush=True)
