"""Reads public traces: Pollux's workloads, and InfiniteHBD's node faults."""

import csv
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from functools import cache, partial
from pathlib import Path
from statistics import fmean

from paceline.api.model import GPU
from paceline.errors import InputError
from paceline.simulation.workload import MAX_SECONDS, Job, Workload, interpolate

Fault = tuple[float, int, bool]  # when, which node, and whether the fault begins or ends

_NODES, _GPUS = 16, 4
_EPOCHS = {"bert": 2, "cifar10": 100, "deepspeech2": 80, "imagenet": 90, "ncf": 10, "yolov3": 50}
_LARGEST_BATCH = {"yolov3": 8}  # for one GPU, where that is less than the largest measured
_DAY = 86400


class _Row(dict[str, str]):
    where = ""

    def number(self, column: str, least: float = 0) -> float:
        try:
            if least <= (value := float(self[column])) <= MAX_SECONDS:
                return value
        except ValueError:
            pass
        raise InputError(f"{self.where}: {column}: {self[column]!r} is not a number from {least:g}")

    def count(self, column: str) -> int:
        if not (value := self.number(column, 1)).is_integer():
            raise InputError(f"{self.where}: {column}: {self[column]!r} is not a whole number")
        return int(value)


def _rows(path: Path, *columns: str) -> Iterator[_Row]:
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            reader, empty = csv.reader(file, skipinitialspace=True), True
            lines = (cells for line in reader if any(cells := [each.strip() for each in line]))
            titles = [title.lower() for title in next(lines, [])]
            for column in columns:
                if titles.count(column) != 1:
                    raise InputError(
                        f"{path}: its first line must name the column {column}, once, with commas "
                        "between the columns"
                    )
            for cells in lines:
                row, empty = _Row(zip(titles, cells, strict=False)), False
                row.where = f"{path}:{reader.line_num}"
                if any(cells[len(titles) :]) or any(column not in row for column in columns):
                    raise InputError(f"{row.where}: has {len(cells)} cells, not {len(titles)}")
                yield row
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (UnicodeError, csv.Error) as error:
        raise InputError(f"{path}: is not CSV in UTF-8: {error}") from None
    if empty:
        raise InputError(f"{path}: has no rows")


class _Application:
    """Measured step times, by nodes, GPUs and the batch of one GPU."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        seen = defaultdict(list)
        common = "local_bsz", "step_time", "sync_time"
        for row in _rows(directory / "placements.csv", "placement", *common):
            digits = str(row.count("placement"))
            seen[len(digits), sum(map(int, digits)), row.count("local_bsz")].append(row)
        for row in _rows(directory / "scalability.csv", "num_nodes", "num_replicas", *common):
            key = row.count("num_nodes"), row.count("num_replicas"), row.count("local_bsz")
            seen[key].append(row)
        self._times: dict[int, dict[int, dict[int, tuple[float, float]]]] = {}
        for (nodes, gpus, batch), rows in seen.items():
            step = fmean(row.number("step_time", 1e-9) for row in rows)
            sync = fmean(row.number("sync_time") for row in rows)
            self._times.setdefault(nodes, {}).setdefault(gpus, {})[batch] = step, min(sync, step)
        batches = [batch for *_, batch in seen]
        self.smallest_batch = min(batches)
        self._largest_batch = _LARGEST_BATCH.get(directory.name, max(batches))
        self.speed = cache(self._speed)
        self.steps = cache(self._steps)

    def _steps(self, batch: int) -> float:
        rows = list(_rows(self._directory / f"validation-{batch}.csv", "iteration"))
        return rows[: _EPOCHS.get(self._directory.name)][-1].number("iteration", 1)

    def _speed(self, batch: int, gpus: int, nodes: int) -> float:
        local = math.ceil(batch / gpus)
        passes = math.ceil(local / self._largest_batch)
        local = math.ceil(local / passes)

        def seconds(by_batch: dict[int, tuple[float, float]]) -> float:
            whole = {n: step + (passes - 1) * (step - sync) for n, (step, sync) in by_batch.items()}
            return interpolate(whole, local)

        # Between two counts of nodes, what stays the same is the GPUs on each.
        by_nodes = {
            count: interpolate(
                {n: seconds(each) for n, each in by_gpus.items()}, gpus / nodes * count
            )
            for count, by_gpus in self._times.items()
        }
        return 1 / interpolate(by_nodes, nodes)


def read_pollux(path: Path) -> list[Workload]:
    """Reads one CSV workload, or a directory of them. `models` must be beside or above it."""
    files = [path]
    if path.is_dir():
        directories = path / "pollux" / "workloads", path / "workloads", path
        files = next(filter(None, (sorted(each.glob("*.csv")) for each in directories)), [])
        if not files:
            raise InputError(f"{path}: has no workloads/*.csv, which Pollux's traces have")
    above = (directory / "models" for directory in files[0].resolve().parents[:3])
    if not (models := next(filter(Path.is_dir, above), None)):
        raise InputError(f"{path}: there is no directory `models` beside it or above it")
    applications = {each.name: each for each in models.iterdir() if each.is_dir()}
    application = cache(_Application)

    def job(row: _Row) -> Job:
        if row["application"] not in applications:
            raise InputError(f"{row.where}: {models} has no application {row['application']!r}")
        model = application(applications[row["application"]])
        batch, asked = row.count("batch_size"), row.count("num_replicas")
        if asked > _NODES * _GPUS:
            raise InputError(f"{row.where}: asks for {asked} of {_NODES * _GPUS} GPUs")
        most = max(min(batch // model.smallest_batch, _NODES * _GPUS), asked)
        speed, steps = partial(model.speed, batch), model.steps(batch)
        return Job(row["name"], row.number("time"), steps, speed, {GPU: Decimal(1)}, asked, 1, most)

    columns = "name", "time", "application", "num_replicas", "batch_size"
    nodes = [{GPU: Decimal(_GPUS)}] * _NODES
    return [Workload(each.stem, nodes, list(map(job, _rows(each, *columns)))) for each in files]


def read_faults(path: Path, speedup: float) -> list[Fault]:
    """Reads a fault trace. Its servers are numbered in the order of their names."""
    if path.is_dir():
        path = path / "fault_trace.json"
    try:
        events = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not JSON: {error}") from None
    if not isinstance(events, list):
        raise InputError(f"{path}: is not a list of events")
    for number, event in enumerate(events):
        match event:
            case {
                "node_id": str(),
                "event_time": int(days) | float(days),
                "event_type": "fault_start" | "fault_end",
            } if 0 <= days <= MAX_SECONDS:
                continue
        raise InputError(
            f"{path}: event {number} needs node_id, event_time in days, and an event_type of "
            "fault_start or fault_end"
        )
    numbers = {name: n for n, name in enumerate(sorted({each["node_id"] for each in events}))}
    faults = [
        (e["event_time"] * _DAY / speedup, numbers[e["node_id"]], e["event_type"] == "fault_start")
        for e in events
    ]
    return sorted(faults, key=lambda fault: fault[0])
