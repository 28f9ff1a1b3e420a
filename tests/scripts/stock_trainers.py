"""Ordinary scripts for each Trainer, which know nothing of Paceline. Usage: stock_trainers.py KIND

Each calls `reached` at some places of a step, where a test can put a fault.
"""

import importlib
import json
import os
import signal
import sys
from pathlib import Path

import torch

SAMPLES, EPOCHS = 36, 2
ROWS = torch.randn(SAMPLES, 3, generator=torch.Generator().manual_seed(0))


def reached(place, step, ids=None):
    """Logs a batch, and has the fault that the file `fault` names: [rank, place, step, signal]."""
    rank, fault = int(os.environ["RANK"]), Path("fault")
    if ids is not None:
        with open("batches", "a") as file:
            print(json.dumps([int(os.environ["PACELINE_ROUND"]), rank, step, ids]), file=file)
    planned = json.loads(fault.read_text()) if fault.exists() else []
    if planned[:3] == [rank, place, step]:
        fault.rename("had-fault")
        if not planned[3]:
            raise OSError("the data cannot be read")
        os.kill(os.getpid(), signal.Signals[planned[3]])


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, at):
        return {"ids": at, "inputs": ROWS[at] + torch.randn(3) / 10}


def layers():
    """Dropout and batch norm give each rank a state of its own."""
    torch.manual_seed(0)
    hidden = torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.2)
    return torch.nn.Sequential(*hidden, torch.nn.Linear(8, 1))


def loss_of(model, inputs):
    return (model(inputs)[:, 0] - inputs.sum(1)).square().mean()


def fit(package, *, accumulate=1, workers=0, stages=1, resumes=False, callbacks=(), hook=None):
    pl = importlib.import_module(package)

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers, self.total_loss = layers(), 0.0
            torch.manual_seed(1 + int(os.environ["RANK"]))

        def training_step(self, batch):
            step = self.global_step + 1
            reached("forward", step, batch["ids"].tolist())
            if hook:
                hook(self)
            loss = loss_of(self.layers, batch["inputs"])
            self.total_loss += loss.item()
            self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
            return loss

        def on_before_optimizer_step(self, optimizer):
            reached("update", self.global_step + 1)

        def validation_step(self, batch):
            if not self.trainer.sanity_checking:
                reached("evaluation", self.global_step)
            self.log("val_loss", loss_of(self.layers, batch["inputs"]), sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=0.02)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    model, size = Model(), int(os.environ["WORLD_SIZE"])
    for stage in range(stages):
        own = pl.callbacks.ModelCheckpoint(f"own-{stage}", save_last=True, save_top_k=0)
        trainer = pl.Trainer(
            max_epochs=EPOCHS,
            accelerator="cpu",
            devices=size,
            strategy="ddp" if size > 1 else "auto",
            accumulate_grad_batches=accumulate,
            callbacks=[own, *callbacks],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        given, last = list(trainer.callbacks), Path(f"own-{stage}/last.ckpt")
        loader = torch.utils.data.DataLoader(Noisy(), 2, shuffle=True, num_workers=workers)
        validation = torch.utils.data.DataLoader(Noisy(), 9)
        trainer.fit(
            model, loader, validation, ckpt_path=last if resumes and last.exists() else None
        )
        assert trainer.callbacks == given
    loss = trainer.callback_metrics["loss"].item()
    return {**model.state_dict(), "sums": torch.tensor([model.total_loss, loss])}


def train(*, accumulate=1, workers=0, stages=1, resumes=False, callbacks=(), hook=None):
    import transformers

    class Model(transformers.PreTrainedModel):  # which saves itself only on rank 0
        def __init__(self):
            super().__init__(transformers.PreTrainedConfig())
            self.layers = layers()

        def forward(self, inputs, ids, return_loss=True):
            if self.training:
                reached("forward", trainer.state.global_step + 1, ids.tolist())
                if hook:
                    hook(self)
            else:
                reached("evaluation", trainer.state.global_step)
            return {"loss": loss_of(self.layers, inputs)}

    class Watcher(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            reached("update", state.global_step + 1)

    args = transformers.Seq2SeqTrainingArguments(
        "own-0",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=accumulate,
        dataloader_num_workers=workers,
        learning_rate=0.02,
        data_seed=0,
        eval_strategy="epoch",
        save_strategy="epoch",
        logging_steps=1,
        use_cpu=True,
        ddp_backend="gloo" if os.environ["WORLD_SIZE"] != "1" else None,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to=[],
    )
    own = [Watcher(), *(make(args) for make in callbacks)]
    trainer = transformers.Seq2SeqTrainer(Model(), args, None, Noisy(), Noisy(), callbacks=own)
    trainer.remove_callback(transformers.PrinterCallback)
    torch.manual_seed(1 + int(os.environ["RANK"]))
    given = list(trainer.callback_handler.callbacks)
    for _ in range(stages):
        trainer.train(resumes and any(Path("own-0").glob("checkpoint-*")))
        assert trainer.callback_handler.callbacks == given
    return trainer.model.state_dict()


def run(kind, **options):
    return train(**options) if kind == "transformers" else fit(kind, **options)


if __name__ == "__main__":
    result = run(sys.argv[1])
    if os.environ["RANK"] == "0":
        torch.save(result, "result.pt")
