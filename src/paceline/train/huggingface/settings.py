"""Describes the experiment of a Hugging Face Trainer, and keeps its global batch."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..objects import fingerprints
from ..resume import experiment

BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps")
_OF_ARGUMENTS = (
    *("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"),
    *("lr_scheduler_type", "warmup_ratio", "warmup_steps", "optim_args", "label_smoothing_factor"),
    *("seed", "data_seed", "neftune_noise_alpha", "beta", "loss_type"),
)
_ROWS = 16


def of_arguments(args: Any, names: tuple[str, ...] = (*_OF_ARGUMENTS, *BATCH)) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if hasattr(args, name)}


def without_manifest(path: Path, now: dict[str, Any]) -> dict[str, Any] | None:
    """Describes a checkpoint without a manifest, from the training arguments that it holds."""
    with contextlib.suppress(Exception):  # they may be of any release of transformers
        args = torch.load(path / "training_args.bin", weights_only=False)
        settings = experiment.describe(of_arguments(args, _OF_ARGUMENTS), now["size"])["settings"]
        return {**now, "settings": settings, "job": "", "process": ""}
    return None


def of_trainer(trainer: Any) -> dict[str, Any]:
    config = getattr(trainer.model, "config", None)
    given = config.to_dict() if hasattr(config, "to_dict") else {}  # type: ignore[union-attr]
    # Loading a tokenizer may change the ids of special tokens.
    numbers = {k: v for k, v in given.items() if type(v) in (int, float) and "token_id" not in k}
    return {"model": numbers, "data": _of_data(trainer.train_dataset)}


def _of_data(data: Any) -> dict[str, Any]:
    found = experiment.data_settings(data)
    if "content" not in found and found.get("samples"):
        if hasattr(data, "with_format"):
            data = data.with_format(None)  # or a transform would run, and draw random numbers
        elif not isinstance(data, (list, tuple)):
            return found
        rows = [data[at] for at in range(0, len(data), len(data) // _ROWS or 1)]
        if all(isinstance(row, Mapping) for row in rows):
            values = [value for row in rows for value in row.values()]
            known = [v for v in values if torch.is_tensor(v) or fingerprints.is_plain(v)]
            hashes = [fingerprints.of_part(each) for each in known]
            found["content"] = f"{zlib.crc32(repr(hashes).encode()):08x}"
    return found


def global_batch(args: Any) -> int:
    return int(args.train_batch_size * args.gradient_accumulation_steps * args.world_size)


def keep_batch(args: Any, batch: int, *, exactly: bool) -> str:
    """Adjusts `args` to keep the global batch, as the Trainer finds its position by steps."""
    devices = args.world_size * max(1, args.n_gpu)
    if batch % devices and exactly:
        raise RuntimeError(
            f"this run cannot continue with {devices} devices and keep its result: its global "
            f"batch of {batch} cannot be split evenly. HuggingFaceCallback(keep_batch=False) "
            "accepts another global batch"
        )
    share = max(1, round(batch / devices))
    most = min(share, args.per_device_train_batch_size)
    each = next(size for size in range(most, 0, -1) if not share % size)
    args.per_device_train_batch_size, args.gradient_accumulation_steps = each, share // each
    how = f"{devices} devices, {each} samples each, accumulated {share // each} times"
    if share * devices == batch:
        return f"keeping the global batch of {batch}: {how}"
    return (
        f"the global batch of {batch} cannot be split evenly and is now {share * devices}: "
        f"{how}; some samples will be repeated or missed"
    )
