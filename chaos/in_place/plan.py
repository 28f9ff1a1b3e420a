"""Chooses the jobs and their faults. The seed determines all of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random
from typing import Literal

from chaos.run import shuffled_cycle

MAX_RANKS = 4
STEPS_PER_FAULT = 24
_BATCHES = 11  # of an epoch of `inside/in_place_trainer.py`
_FAULTS, _FEW_FAULTS = 22, 5  # of one job, besides the fault in its last step
Action = Literal["kill", "evict", "lose", "resize", "controller", "power off"]


@dataclass(frozen=True)
class Shape:
    name: str
    replicas: int
    features: tuple[str, ...]
    is_elastic: bool = False
    processes: int = 1  # in each replica
    spares: int = 0

    @property
    def steps_per_epoch(self) -> int:
        return -(-_BATCHES // 2) if "commits-per-update" in self.features else _BATCHES


SHAPES = (
    Shape("elastic", 3, ("evaluates",), is_elastic=True),
    Shape("exact", 3, ("dropout", "evaluates")),
    Shape("one-replica", 1, ("dropout", "accumulates", "workers", "evaluates"), processes=3),
    Shape("accumulating", 4, ("accumulates", "workers", "persistent", "views"), is_elastic=True),
    Shape("spare", 3, ("dropout", "logs-loss", "evaluates"), spares=1),
    Shape("validating", 2, ("commits-per-update", "validates", "evaluates"), processes=2),
    Shape("elastic-spare", 3, ("commits-per-update", "workers"), is_elastic=True, spares=1),
    Shape("logging", 3, ("logs-loss-late", "validates"), is_elastic=True),
    Shape("two-ranks", 1, ("dropout", "evaluates", "workers", "persistent"), processes=2),
)


@dataclass(frozen=True)
class Trigger:
    """A rank kills or stops itself at a moment of `inside/moments.py`."""

    moment: str
    rank: int | None = None  # None is the first rank that gets there
    hangs: bool = False


@dataclass(frozen=True)
class Fault:
    kind: str
    triggers: tuple[Trigger, ...] = ()
    actions: tuple[tuple[Action, int], ...] = ()  # from outside, each with a rank or a size
    count: int = 1  # of faults
    step: int = 0
    delay: float = 0  # of the actions


@dataclass(frozen=True)
class Plan:
    shape: Shape
    epochs: int
    faults: tuple[Fault, ...]


def plan(seed: int, number: int, *, quick: bool, on_cluster: bool) -> Plan:
    """Returns the plan of the run's job with this number, which counts from 1."""
    rng, shape = Random(f"{seed} {number}"), SHAPES[(number - 1) % len(SHAPES)]
    faults, size = [], shape.replicas * shape.processes
    places = _places(shape, rng, quick=quick, on_cluster=on_cluster)
    for at, kind in enumerate(places):
        fault = rng.choice(_faults(shape, size, rng)[kind])
        size = dict(fault.actions).get("resize", size)
        step = 8 + at * STEPS_PER_FAULT + rng.randrange(_BATCHES)
        faults.append(replace(fault, step=step, delay=rng.uniform(0, 0.05)))
    epochs = (len(faults) + 1) * STEPS_PER_FAULT // shape.steps_per_epoch
    moment = rng.choice(["forward", "all-reduce", "optimizer"])
    last = Fault("kill in the last step", (Trigger(moment, rng.randrange(size)),))
    return Plan(shape, epochs, (*faults, replace(last, step=epochs * shape.steps_per_epoch - 1)))


def _places(shape: Shape, rng: Random, *, quick: bool, on_cluster: bool) -> Iterator[str]:
    """Yields the classes of a job's faults."""
    classes = ["random", "random", "in a step", "in a step", "ahead", "outside a step", "second"]
    classes = [*classes, "several"] * 2 + ["hang"] * (not quick) + ["resize"] * 3 * shape.is_elastic
    classes += ["replica"] * 2 * (shape.replicas > 1)
    chosen = shuffled_cycle(classes, rng)
    for at in range(_FEW_FAULTS if quick or on_cluster else _FAULTS):
        is_node = on_cluster and at == 0 and shape.replicas > 1 and not quick
        yield "node" if is_node else next(chosen)


def _faults(shape: Shape, size: int, rng: Random) -> dict[str, list[Fault]]:
    """Returns the possible faults by class. Each leaves at least one rank with the state."""
    victim, other = rng.sample(range(size), 2)
    kill = Trigger("forward", victim)
    new_size = rng.choice([each for each in range(2, MAX_RANKS + 1) if each != size])
    resize: tuple[Action, int] = "resize", new_size

    def at(moment: str, rank: int | None = victim) -> Fault:
        return Fault(f"kill at: {moment}", (Trigger(moment, rank),))

    def then(moment: str, rank: int | None) -> Fault:
        return Fault(f"kill, and again at: {moment}", (kill, Trigger(moment, rank)), count=2)

    in_step = ["forward", "backward", "all-reduce", "reduced", "optimizer", "commit"]
    outside = [at("snapshot"), at("checkpoint", None)]
    outside += [at("evaluation", 0)] * 2 * ("evaluates" in shape.features)
    outside += [at("validation")] * ("validates" in shape.features)
    outside += [at("other collective")] * bool(
        {"validates", "logs-loss", "logs-loss-late"} & set(shape.features)
    )
    second = [then("receive", victim), *[then("set-up", victim)] * (not shape.spares)]
    several = [Fault("kill, and the controller", (), (("kill", victim), ("controller", 0)), 2)]
    ahead = Fault("kill at: reduced", (Trigger("reduced", victim),))
    if size > 2:
        second += [then("formation", other), then("new group", other), then("send", None)]
        several += [Fault("kill two ranks", (), (("kill", victim), ("kill", other)), 2)] * 2
    if size > 2 and "logs-loss" not in shape.features:  # there, no rank gets ahead
        ahead = Fault("kill with a rank behind", (*ahead.triggers, Trigger("behind", other)))
    hang = Trigger(rng.choice(in_step), victim, hangs=True)
    return {
        "random": [Fault("kill at a random time", (), (("kill", victim),))],
        "in a step": list(map(at, in_step)),
        "ahead": [ahead],
        "outside a step": outside,
        "second": second,
        "several": several,
        "hang": [Fault("hang", (hang,))],
        "replica": [
            Fault("terminate a supervisor", (), (("evict", victim),)),
            Fault("kill a supervisor", (), (("lose", victim),)),
        ],
        "resize": [Fault("grow" if new_size > size else "shrink", (), (resize,))],
        "node": [Fault("power off a node", (), (("power off", 2),))],
    }
