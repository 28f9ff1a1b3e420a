"""What makes a run one experiment and not another, and the refusal to resume another's state.

A description is saved with the state. Only settings that both descriptions have are compared, so a
script may gain an option. The length of a run is no setting, as a longer run is the same one.
"""

from __future__ import annotations

import math
import numbers
import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from . import fingerprints
from .messages import DirectoryError
from .rounds import current_job

ACCEPT_VARIABLE = "PACELINE_ACCEPT_CHANGES"
_SHOWN = 5
_MAX_CHOSEN_SEED = 1 << 24  # a larger one comes from the clock or from the system
_PROCESS = os.urandom(8).hex()
# A script may draw these anew at each start, so the rounds of one job do not compare them.
_DRAWN = re.compile(r"seed$|content$", re.IGNORECASE)
_HYPERPARAMETER = re.compile(
    r"(^|_)(lr|learning_rate|wd|decay|momentum|dropout|drop_path|betas?\d?|alpha|gamma|lambda|eps"
    r"|epsilon|temperature|smoothing|clip|grad_norm|mixup|cutmix|seed|fold|trial|optimizer|optim"
    r"|activation|dataset|batch_size|bs|(lora|loss|kl|reg|aux)_(r|rank|weight|coef))$"
)
_UNRELATED = re.compile(r"(^|_)(eval|val|valid|test|log|slurm|paceline|pytest|hypothesis)(_|$)")
# Names of what says where and how a run is carried out, and not what it learns.
_OPERATIONAL = re.compile(
    r"(^|_)(workers?|rank|world|devices?|gpus?|nodes?|port|time|timestamp|date|resume|ckpt|pid"
    r"|checkpoints?|dir|path|root|log|save|verbose|debug|id|name|pin|prefetch|training|start)(_|$)"
)
_OF_PACE = re.compile(
    r"(^|_)(sleep|pause|delay|wait|timeout|deadline|limit|seconds?|secs?|minutes?|hours?|every"
    r"|interval|freq|frequency|print|threads?|procs?|nproc|mem|memory|gb|mb|at|after|until|stop)(_|$)"
)
_LENGTH = re.compile(r"epochs?$|steps$|iters$|iterations$|t_max$|max_time$", re.IGNORECASE)
_OF_SCHEDULERS = ("gamma", "factor", "patience", "eta_min", "step_size")
_OF_IMPLEMENTATION = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def is_length(name: str) -> bool:
    return bool(_LENGTH.search(name))


def _words(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", name.lower())


def is_operational(name: str) -> bool:
    return bool(_OPERATIONAL.search(_words(name))) or is_length(name)


def is_hyperparameter(name: str) -> bool:
    return bool(_HYPERPARAMETER.search(_words(name))) and not _UNRELATED.search(_words(name))


def _flattened(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """An object whose text would hold its address is known by its type."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _flattened(inner, f"{name}.{key}" if name else str(key))
    elif isinstance(value, (list, tuple, set, frozenset)):
        items = [str(each) for inner in value for _, each in _flattened(inner, "")]
        yield name, f"[{', '.join(items if isinstance(value, (list, tuple)) else sorted(items))}]"
    elif value is None or type(value) in (bool, int, str):
        yield name, value
    elif isinstance(value, numbers.Real):
        yield name, float(value) if math.isfinite(value) else str(value)
    elif isinstance(value, torch.Tensor):
        yield name, value.item() if value.numel() == 1 else f"{fingerprints.of_tensor(value):08x}"
    else:
        yield name, type(value).__name__ if " at 0x" in str(value) else str(value)


def _parsed(text: str) -> object:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return os.path.basename(text.rstrip("/"))  # each job may have its own copy of the data


def _command_line() -> dict[str, object]:
    """The value of each flag, and of each argument that has no name."""
    found: dict[str, object] = {}
    flag = ""
    for at, word in enumerate(sys.argv[1:], 1):
        name, has_value, value = word.partition("=")
        is_flag = bool(re.match(r"--?[a-zA-Z]", word))
        if has_value:
            found[name] = _parsed(value)
        elif not is_flag:
            found[flag or f"argument {at}"] = _parsed(word)
        flag = word if is_flag and not has_value else ""
    return found


def _possible_settings() -> dict[str, Any]:
    """The numbers and the configuration files on the command line that may change a result."""
    return {
        name: value
        for name, value in _flattened(_command_line(), "")
        if not isinstance(value, str) or re.search(r"\.(ya?ml|json|toml|gin|py)$", value)
        if not is_operational(name)
        if not (_UNRELATED.search(_words(name)) or _OF_PACE.search(_words(name)))
    }


def _of_invocation() -> dict[str, Any]:
    """Flags and variables that have the usual name of a hyperparameter."""
    given = {f"${name}": _parsed(value) for name, value in os.environ.items()}
    given.update(_command_line())
    found = {name: value for name, value in given.items() if is_hyperparameter(name)}
    if torch.initial_seed() >= _MAX_CHOSEN_SEED:
        found.pop("$PL_GLOBAL_SEED", None)  # Lightning has drawn it
    return found


def _content(data: Any) -> int | None:
    """Of data that is in memory already. Loading a sample could be slow, or draw random numbers."""
    kinds = torch.utils.data
    if isinstance(data, kinds.Subset):
        chosen = fingerprints.of_tensor(torch.as_tensor(data.indices))
        return chosen ^ (_content(data.dataset) or 0)
    if isinstance(data, (kinds.TensorDataset, kinds.ConcatDataset)):
        found = [_content(each) for each in getattr(data, "tensors", None) or data.datasets]
    elif isinstance(data, (list, tuple, range)):
        found = [_content(each) for each in data[:: len(data) // 64 or 1]]
    elif isinstance(data, torch.Tensor):
        return fingerprints.of_tensor(data[:: len(data) // 64 or 1] if data.dim() else data)
    elif type(data).__name__ == "ndarray" and data.ndim and not data.dtype.hasobject:
        return zlib.crc32(data[:: len(data) // 64 or 1].tobytes())
    else:
        return zlib.crc32(repr(data).encode()) if isinstance(data, numbers.Real) else None
    return None if set(found) <= {None} else zlib.crc32(repr(found).encode())


def data_settings(data: Any) -> dict[str, Any]:
    found: dict[str, Any] = {"samples": data} if isinstance(data, int) else {}
    if hasattr(data, "__len__"):
        found["samples"] = len(data)
        if (content := _content(data)) is not None:
            found["content"] = f"{content:08x}"
    return found


def _of_layers(model: Any) -> Iterator[tuple[str, str]]:
    """Only PyTorch's own layers, as another's text may name its rank or its device."""
    for name, layer in model.named_modules():
        kind = next(each for each in type(layer).__mro__ if not each.__name__.startswith("FSDP"))
        if kind.__module__.startswith("torch.nn.modules") and not any(
            True for _ in layer.children()
        ):
            # A script may pick SyncBatchNorm only where it has several ranks.
            title = re.sub(r"^(Sync)?BatchNorm.*", "BatchNorm", kind.__name__)
            yield name.replace("_orig_mod.", "") or "layer", f"{title}({layer.extra_repr()})"


def object_settings(value: Any) -> dict[str, Any]:
    """Of an object as the script has made it, before anything is restored."""
    if isinstance(value, torch.nn.Module):
        return dict(_of_layers(value))
    if isinstance(value, torch.optim.Optimizer):
        found: dict[str, Any] = {"type": type(value).__name__}
        for at, group in enumerate(value.param_groups):
            own = {k: v for k, v in group.items() if k not in _OF_IMPLEMENTATION}
            own["lr"] = own.pop("initial_lr", own.get("lr"))  # a scheduler has changed it already
            found.update({group_setting(at, key): each for key, each in own.items()})
        return found
    if isinstance(value, dict):
        given = _flattened({k: v for k, v in value.items() if fingerprints.is_plain(v)}, "")
        return {name: each for name, each in given if is_hyperparameter(name)}
    if hasattr(value, "optimizer") and hasattr(value, "last_epoch"):
        own = {name: getattr(value, name) for name in _OF_SCHEDULERS if hasattr(value, name)}
        return {"type": type(value).__name__, **own}
    return {}


def group_setting(group: int, key: str) -> str:
    return f"group{group}.{key}" if group else key


def describe(settings: Mapping[str, Any], size: int) -> dict[str, Any]:
    """As JSON. `size` is the number of ranks."""
    seed = torch.initial_seed()
    return {
        "settings": dict(_flattened({**_of_invocation(), **settings}, "")),
        "arguments": _possible_settings(),
        "seed": seed if seed < _MAX_CHOSEN_SEED else None,
        "size": size,
        "job": current_job()[0],
        "round": current_job()[1],
        "process": f"{_PROCESS}-{os.getpid()}",
    }


def is_same_process(saved: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    return bool(saved["process"] == now["process"])


def is_accepted(accept: bool) -> bool:
    return accept or os.environ.get(ACCEPT_VARIABLE, "0").lower() not in ("", "0", "false")


def _is_scaled(before: Any, after: Any, ratio: float) -> bool:
    if not all(type(each) in (int, float) for each in (before, after)):
        return False
    # A whole number, such as a batch size, has been rounded.
    slack = max(1, ratio) - 1e-9 if type(before) is type(after) is int else 0
    factors = (ratio, math.sqrt(ratio), 1 / ratio)
    return any(math.isclose(before * by, after, rel_tol=1e-6, abs_tol=slack) for by in factors)


def _is_next_round(saved: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Not so for the next trial of a sweep that one job runs, in one process or from a shell."""
    is_same_job = bool(now["job"]) and saved["job"] == now["job"]
    is_later = is_same_job and saved.get("round") != now["round"]
    is_retry = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0" and not now["job"]
    return (is_later or is_retry) and not is_same_process(saved, now)


def other_arguments(saved: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """A wrapper may work arguments out from the size or the time, so those runs are excused."""
    if _is_next_round(saved, now) or saved["size"] != now["size"]:
        return {}
    before, after = saved.get("arguments", {}), now["arguments"]
    return {
        name: (before[name], new) for name, new in after.items() if before.get(name, new) != new
    }


def differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    before, after = dict(saved["settings"]), dict(now["settings"])
    is_later_state, ratio = is_same_process(saved, now), now["size"] / saved["size"]
    is_next_round = _is_next_round(saved, now)
    is_seeded = None not in (saved["seed"], now["seed"])
    if is_seeded and ratio == 1:
        before["the seed"], after["the seed"] = saved["seed"], now["seed"]
    # Data that a script draws without a seed differs at every start.
    has_same_draws = is_later_state or (is_seeded and saved["seed"] == now["seed"] and ratio == 1)
    found = {}
    for name in (name for name in after if name in before and before[name] != after[name]):
        follows_size = ratio != 1 and (
            is_next_round
            or (
                re.search(r"lr$|rate$|batch|bs$|accum|samples$", name, re.IGNORECASE)
                and _is_scaled(before[name], after[name], ratio)
            )
        )
        is_drawn = is_next_round and _DRAWN.search(name)
        if not (follows_size or is_drawn or (name.endswith("content") and not has_same_draws)):
            found[name] = before[name], after[name]
    # A flag with a fraction is a rate or a weight. A whole number may well say how to run.
    for name, values in other_arguments(saved, now).items():
        if float in map(type, values) and not name.startswith("argument "):
            found[name] = values
    return found


def refusal(changed: Mapping[str, tuple[Any, Any]], folder: object) -> DirectoryError:
    told = [f"{name} was {old!r} and is now {new!r}" for name, (old, new) in changed.items()]
    more = f", and {len(told) - _SHOWN} more differ" if len(told) > _SHOWN else ""
    return DirectoryError(
        f"{folder} holds the state of another experiment: {', '.join(told[:_SHOWN])}{more}. "
        "Give each experiment a directory of its own. To go on from that state with the new "
        f"settings, set {ACCEPT_VARIABLE}=1"
    )


def check(
    saved: Mapping[str, Any] | None, now: Mapping[str, Any], folder: object, accept: bool = False
) -> list[str]:
    """Raises, unless nothing differs or the user accepts it. Returns the names of what differs."""
    changed = differences(saved, now) if saved else {}
    if changed and not is_accepted(accept):
        raise refusal(changed, folder)
    return list(changed)


def apply_changes(objects: Mapping[str, Any], saved: Mapping[str, Any], given: Any) -> None:
    """Puts accepted settings back, which restoring has overwritten with the saved ones.

    `given` has the `object_settings` of each object, by its name, for those that have changed.
    """
    for name, value in objects.items():
        new = given.get(name, {})
        if isinstance(value, torch.optim.Optimizer):
            for at, group in enumerate(value.param_groups):
                for key in [key for key in group if group_setting(at, key) in new]:
                    wanted = new[group_setting(at, key)]
                    old = saved["settings"][f"{name}.{group_setting(at, key)}"]
                    if key == "lr" and old:  # the schedule so far still applies
                        for rate in {"lr", "initial_lr"} & group.keys():
                            group[rate] = group[rate] / old * wanted
                    else:
                        group[key] = wanted
        elif isinstance(value, dict):
            value.update(new)
        else:
            vars(value).update({key: new[key] for key in _OF_SCHEDULERS if key in new})
    for value in objects.values():
        if hasattr(value, "base_lrs") and hasattr(value, "optimizer"):
            value.base_lrs = [group["initial_lr"] for group in value.optimizer.param_groups]
