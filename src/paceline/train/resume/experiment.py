"""Describes the settings of a run, and refuses to resume the state of another experiment.

A description is saved with the state. While steps are left, only settings that both descriptions
have are compared, so a script may gain an option. The length of a run is not a setting: a longer
run is the same experiment.
"""

from __future__ import annotations

import ast
import math
import numbers
import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..messages import DirectoryError
from ..objects import fingerprints
from ..storage.rounds import current_job
from . import loop_source

ACCEPT_VARIABLE = "PACELINE_ACCEPT_CHANGES"
_SHOWN = 5
_MAX_CHOSEN_SEED = 1 << 24  # a larger seed comes from the clock or from the system
_PROCESS = os.urandom(8).hex()
# A script may draw these anew at each start, so the rounds of one job do not compare them.
_DRAWN = re.compile(r"seed$|content$", re.IGNORECASE)
_HYPERPARAMETER = re.compile(
    r"(^|_)(lr|learning_rate|wd|decay|momentum|dropout|drop_path|betas?\d?|alpha|gamma|lambda|eps"
    r"|epsilon|temperature|smoothing|clip|grad_norm|mixup|cutmix|seed|fold|trial|optimizer|optim"
    r"|activation|dataset|batch_size|bs|(lora|loss|kl|reg|aux)_(r|rank|weight|coef))$"
)
_UNRELATED = re.compile(r"(^|_)(eval|val|valid|test|log|slurm|paceline|pytest|hypothesis)(_|$)")
# Names of settings that say where and how a run executes, and not what it learns.
_OPERATIONAL = re.compile(
    r"(^|_)(workers?|rank|world|devices?|gpus?|nodes?|port|time|timestamp|date|resume|ckpt|pid"
    r"|checkpoints?|dir|path|root|log|save|verbose|debug|id|name|pin|prefetch|training|start)(_|$)"
)
_OF_PACE = re.compile(
    r"(^|_)(sleep|pause|delay|wait|timeout|deadline|limit|seconds?|secs?|minutes?|hours?|every"
    r"|interval|freq|frequency|print|threads?|procs?|nproc|mem|memory|gb|mb|at|after|until|stop)(_|$)"
)
# Flags and values with which a finished run is started again, to use its model.
_OF_REUSE = re.compile(r"(^|_)(resume|scratch|eval|test|validate|predict|infer|export|generate)")
_LENGTH = re.compile(r"epochs?$|steps$|iters$|iterations$|t_max$|max_time$", re.IGNORECASE)
# Whole numbers that say how long a run is, or how it is executed.
_OF_EXTENT = re.compile(
    r"^_?[ej]$|(^|_)(n?(epoch|step|iter|iteration|update|episode|round|generation)s?|batches"
    r"|(max|total|train)_(tokens|samples|examples|frames)|budget|duration|days|patience|keep|jobs?"
    r"|cpus?|cores|cuda|processes|retry|retries|restarts?|attempts?|verbosity|cache|bucket)(_|$)"
)
# Settings that are named like a length, and yet are no length of the run.
_OF_SCHEDULE = re.compile(r"warm_?up|accum|decay|anneal|diffusion|unroll|rollout|inner|step_size")
_OF_SIZE = re.compile(
    r"batch|accum|parallel|shard|replica|strategy|backend|launch|dist|ddp|fsdp|zero|sync|host|addr"
    r"|url|machines|stages|chunks|mesh|warm_?up|(^|_)(m?bs|[tpdce]p|np|b)(_|$)"
)
_OF_SCHEDULERS = ("gamma", "factor", "patience", "eta_min", "step_size")
_OF_IMPLEMENTATION = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
_used: dict[tuple[Path, str], dict[str, Any]] = {}  # by this process


def is_length(name: str) -> bool:
    return bool(_LENGTH.search(name))


def _words(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", name.lower())


def is_operational(name: str) -> bool:
    return bool(_OPERATIONAL.search(_words(name))) or is_length(name)


def is_hyperparameter(name: str) -> bool:
    return bool(_HYPERPARAMETER.search(_words(name))) and not _UNRELATED.search(_words(name))


def _flattened(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yields nested settings as plain values. An object without a stable text gives its type."""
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
    """Returns the value of each flag and of each positional argument."""
    found: dict[str, object] = {}
    flag = ""
    for at, word in enumerate(sys.argv[1:], 1):
        name, has_value, value = word.partition("=")
        is_flag = bool(re.match(r"--?[a-zA-Z]", word))
        if has_value:
            found[name] = _parsed(value)
        elif is_flag:
            found[word] = True
        else:
            found[flag or f"argument {at}"] = _parsed(word)
        flag = word if is_flag and not has_value else ""
    return found


def _possible_settings() -> dict[str, Any]:
    """Returns the arguments on the command line that may matter."""
    return {
        name: value
        for name, value in _flattened(_command_line(), "")
        if not _OPERATIONAL.search(_words(name))
        if not is_length(name) or _OF_SCHEDULE.search(_words(name))
        if not (_UNRELATED.search(_words(name)) or _OF_PACE.search(_words(name)))
    }


def _of_invocation() -> dict[str, Any]:
    """Returns the flags and environment variables that are named like a hyperparameter."""
    given = {f"${name}": _parsed(value) for name, value in os.environ.items()}
    given.update(_command_line())
    found = {name: value for name, value in given.items() if is_hyperparameter(name)}
    if torch.initial_seed() >= _MAX_CHOSEN_SEED:
        found.pop("$PL_GLOBAL_SEED", None)  # Lightning has drawn it
    return found


def _content(data: Any) -> int | None:
    """Hashes data that is in memory. Loading a sample could be slow, or draw random numbers."""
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
    """Describes PyTorch's own layers. The text of other layers may name a rank or a device."""
    for name, layer in model.named_modules():
        kind = next(each for each in type(layer).__mro__ if not each.__name__.startswith("FSDP"))
        if kind.__module__.startswith("torch.nn.modules") and not any(
            True for _ in layer.children()
        ):
            # A script may pick SyncBatchNorm only where it has several ranks.
            title = re.sub(r"^(Sync)?BatchNorm.*", "BatchNorm", kind.__name__)
            yield name.replace("_orig_mod.", "") or "layer", f"{title}({layer.extra_repr()})"


def object_settings(value: Any) -> dict[str, Any]:
    """Returns the settings of an object. Call it before the object is restored."""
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


def describe(settings: Mapping[str, Any], size: int, total: int | None = None) -> dict[str, Any]:
    """Returns the description of this run, as JSON. `size` is the number of ranks."""
    seed = torch.initial_seed()
    return {
        "settings": dict(_flattened({**_of_invocation(), **settings}, "")),
        "arguments": _possible_settings(),
        "seed": seed if seed < _MAX_CHOSEN_SEED else None,
        "size": size,
        "total": total,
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
    """Returns whether this is a restart, and not the next trial of a sweep in one job."""
    is_same_job = bool(now["job"]) and saved["job"] == now["job"]
    is_later = is_same_job and saved.get("round") != now["round"]
    is_retry = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0" and not now["job"]
    return (is_later or is_retry) and not is_same_process(saved, now)


def other_arguments(saved: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Returns the changed arguments, without those that follow a restart or a resize."""
    if _is_next_round(saved, now):
        return {}
    ratio = now["size"] / saved["size"]
    before, after = saved.get("arguments", {}), now["arguments"]
    pairs = {name: (before.get(name), after.get(name)) for name in {**before, **after}}
    return {
        name: (old, new)
        for name, (old, new) in pairs.items()
        if old != new and not _OF_REUSE.search(_words(f"{name} {old} {new}"))
        if ratio == 1 or not _follows_size(name, old, new, ratio)
    }


def _follows_size(name: str, old: Any, new: Any, ratio: float) -> bool:
    if None in (old, new) or any(_OF_SIZE.search(_words(each)) for each in _spellings(name)):
        return True
    if type(old) is type(new) is int:
        return bool(math.isclose(old * ratio, new) or math.isclose(old, new * ratio))
    return _is_scaled(old, new, ratio)


def _spellings(flag: str) -> set[str]:
    """Returns the names of a flag in the script's source, such as `-n` and `--epochs`."""
    module, _ = loop_source.scope_and_loops(getattr(sys.modules["__main__"], "__file__", ""), 0)
    found = {flag}
    for call in (each for each in ast.walk(module) if isinstance(each, ast.Call)):
        given = [*call.args, *(each.value for each in call.keywords if each.arg == "dest")]
        names = {str(each.value) for each in given if isinstance(each, ast.Constant)}
        found |= names if flag in names else set()
    return found


def _is_choice(name: str, values: tuple[Any, Any]) -> bool:
    """Returns whether a changed flag says what the run learns, and not how long or how it runs."""
    if None in values or name.startswith("argument "):
        return False
    # A word or a number that looks like a date is the name of a run.
    if any(isinstance(v, str) and not re.search(r"\d{4}", v) for v in values):
        return True
    if not all(type(v) in (int, float) and v < _MAX_CHOSEN_SEED for v in values):
        return float in map(type, values) and not _OF_EXTENT.search(_words(name))
    names = [_words(each) for each in _spellings(name)]
    others = (_OPERATIONAL, _OF_PACE, _UNRELATED, _LENGTH, _OF_EXTENT)
    is_other = any(pattern.search(each) for pattern in others for each in names)
    return any(map(_OF_SCHEDULE.search, names)) or not is_other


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
    for name, values in other_arguments(saved, now).items():
        if values != (saved.get("total"), now.get("total")) and _is_choice(name, values):
            found[name] = values
    return found


def refusal(changed: Mapping[str, tuple[Any, Any]], directory: object) -> DirectoryError:
    told = [f"{name} was {old!r} and is now {new!r}" for name, (old, new) in changed.items()]
    more = f", and {len(told) - _SHOWN} more differ" if len(told) > _SHOWN else ""
    return DirectoryError(
        f"{directory} holds the state of another experiment: {', '.join(told[:_SHOWN])}{more}. "
        "Give each experiment its own directory. To continue from that state with the new "
        f"settings, set {ACCEPT_VARIABLE}=1"
    )


def apply_changes(objects: Mapping[str, Any], saved: Mapping[str, Any], given: Any) -> None:
    """Applies accepted new settings, which the restore has overwritten with the saved values.

    `given` has the changed `object_settings` of each object, by the object's name.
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


class Checked(NamedTuple):
    changed: list[str]
    # To raise if no step is left. A run that may be another trial would report this one's result.
    if_finished: DirectoryError | None


def check(
    saved: dict[str, Any] | None,
    now: dict[str, Any],
    directory: Path,
    part: str,
    accept: bool,
    *,
    is_same_data: bool = False,
) -> Checked:
    """Raises if the directory holds another experiment, or an earlier fold of this process.

    `part` names the description, where a run has several. A round that only restores a finished run
    saves nothing, so this process also remembers which directories it has used.
    """
    key = directory.resolve(), part
    earlier = _used.get(key) if saved else None
    is_repeated = bool(earlier and is_same_process(earlier, now))
    changed = differences(saved, now) if saved else {}
    refused = changed or (differences(earlier, now) if earlier and is_repeated else {})
    if refused and not is_accepted(accept):
        raise refusal(refused, directory)
    _used[key] = dict(now)
    if not saved or is_accepted(accept):
        return Checked(list(changed), None)
    if arguments := other_arguments(saved, now):
        return Checked(list(changed), refusal(arguments, directory))
    return Checked(
        list(changed), _next_fold(directory) if is_repeated and not is_same_data else None
    )


def _next_fold(directory: Path) -> DirectoryError:
    return DirectoryError(
        f"this script has already trained to the end in {directory}, so the next fold or trial "
        "would get that result and make no step. Give each fold its own directory. To "
        f"continue from that state, set {ACCEPT_VARIABLE}=1"
    )
