"""Job faults: each one affects one training job, and returns its allowed cost."""

import contextlib
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from random import Random

import psutil

from chaos import processes
from chaos.invariants import Breach, Cost
from chaos.subject import Shape, Subject
from chaos.waiting import Stuck, until

Blow = Callable[[Subject, Random], Cost]
FAILURE = Cost(failures=(1, 1), rounds=1)
DISRUPTION = Cost(disruptions=(1, 1), rounds=1)
_CHECKPOINTS = "step-*[0-9]"


def regrowth(job: Subject) -> Cost:
    """Returns the allowed resizes of a job that may continue without a lost replica."""
    return Cost(resizes=(0, int(job.size > job.shape.least)))


def latecomers(job: Subject, new: int) -> Cost:
    """Returns the allowed resizes for new pods that start late and join a later round."""
    spare = min(new - 1, job.size - job.shape.least) if job.site.on_cluster else 0
    return Cost(resizes=(0, max(spare, 0)))


def _supervisor(job: Subject, dice: Random) -> psutil.Process:
    return processes.supervisor_of(dice.choice(job.ranks()))


def kill_rank(job: Subject, dice: Random) -> Cost:
    processes.end(dice.choice(job.ranks()))
    job.tally.landed("kill a rank", job.name)
    return FAILURE


def kill_all_ranks(job: Subject, dice: Random) -> Cost:
    first, *others = job.ranks()
    for rank in others:
        processes.freeze(rank)  # or it might exit by itself before it is killed
    processes.end(first)
    for rank in others:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.end(rank)
    job.tally.landed("kill every rank", job.name)
    return FAILURE


def kill_supervisor(job: Subject, dice: Random) -> Cost:
    processes.end(_supervisor(job, dice))
    job.tally.landed("kill a supervisor", job.name)
    return FAILURE + regrowth(job)


def evict_supervisor(job: Subject, dice: Random) -> Cost:
    processes.end(_supervisor(job, dice), signal.SIGTERM)
    job.tally.landed("terminate a supervisor", job.name)
    return DISRUPTION + regrowth(job)


def pause_rank(job: Subject, dice: Random) -> Cost:
    with processes.frozen(dice.choice(job.ranks())):
        job.tally.landed("stop a rank briefly", job.name)
        time.sleep(dice.uniform(0.1, 2))
    return Cost()


def pause_supervisor(job: Subject, dice: Random) -> Cost:
    with processes.frozen(_supervisor(job, dice)):
        job.tally.landed("stop a supervisor briefly", job.name)
        time.sleep(dice.uniform(0.1, 2))
    return Cost()


def hang(job: Subject, dice: Random) -> Cost:
    for rank in job.ranks():
        processes.freeze(rank)
    job.tally.landed("stop every rank permanently", job.name)
    return FAILURE


def lose_supervisor(job: Subject, dice: Random) -> Cost:
    processes.freeze(supervisor := _supervisor(job, dice))
    job.tally.landed("stop a supervisor permanently", job.name)
    until(lambda: not processes.lives(supervisor), "a silent supervisor to be killed")
    return DISRUPTION + regrowth(job)


def bring_back_supervisor(job: Subject, dice: Random) -> Cost:
    """Reconnects a replaced supervisor, as happens after a network partition."""
    old = _supervisor(job, dice)
    command, env = old.cmdline(), old.environ()
    processes.end(old)
    job.tally.landed("kill a supervisor", job.name)
    job.settle(FAILURE + regrowth(job))
    with subprocess.Popen(command, env=env, start_new_session=True) as ghost:
        try:
            until(lambda: ghost.poll() is not None, "a replaced supervisor to be refused", 60)
            job.tally.landed("bring back a replaced supervisor", job.name)
            if ghost.returncode:
                crash = f"a replaced supervisor ended with {ghost.returncode}, not by being refused"
                job.tally.broken(job.name, Breach("superseded", crash))
        except Stuck as stuck:
            job.tally.broken(job.name, Breach("superseded", str(stuck)))
            ghost.kill()
    return Cost()


def plant_checkpoint(job: Subject, dice: Random) -> Cost:
    """Publishes a later step of a superseded round, and kills the next round before it saves."""
    successor = job.settled["round"] + 1
    job.awaits(lambda _: any(job.saved.glob(_CHECKPOINTS)), "a checkpoint")
    job.tell("hold")
    try:
        cost = kill_rank(job, dice)
        job.awaits(lambda _: len(job.notes("start", successor)) == job.size, "the next round")
        if whole := sorted(job.saved.glob(_CHECKPOINTS)):
            step = job.notes("start", successor)[0]["resumed"] + 1000
            late = job.saved / f"step-{step:08}-round-{successor - 1}"
            with contextlib.suppress(OSError):  # the disk may be full
                shutil.copytree(whole[-1], late.with_suffix(".partial")).rename(late)
                job.tally.landed("publish a superseded checkpoint", job.name, late.name)
        processes.end(dice.choice(job.ranks(successor)))
        job.tally.landed("kill a rank", job.name)
    finally:
        job.tell("hold", holds=False)
    return cost + FAILURE


def resize(job: Subject, dice: Random, label: str = "resize") -> Cost:
    old = job.size
    job.size = dice.choice([n for n in range(job.shape.least, job.shape.most + 1) if n != old])
    job.insist(lambda: job.site.client.scale(job.name, job.size), "be resized")
    job.tally.landed(label, job.name, f"to {job.size}")
    return Cost(resizes=(1, 1), rounds=1) + latecomers(job, job.size - old)


def suspend(job: Subject, dice: Random, label: str = "suspend") -> Cost:
    job.insist(lambda: job.site.client.suspend(job.name), "be suspended")
    job.awaits(lambda status: status["phase"] == "Suspended" and not status["replicas"], "rest")
    job.tally.landed(label, job.name)
    job.check_rest()
    job.insist(lambda: job.site.client.resume(job.name), "be resumed")
    return DISRUPTION + latecomers(job, job.size)


def restart(job: Subject, dice: Random, label: str = "restart") -> Cost:
    tries = job.insist(lambda: job.site.client.restart(job.name), "be restarted")
    job.tally.landed(label, job.name)
    return Cost(disruptions=(1, tries), rounds=1)  # a try that failed may have been stored


def delete(job: Subject, dice: Random, label: str = "delete") -> Cost:
    job.delete(force=dice.random() < 0.3)
    job.tally.landed(label, job.name)
    return Cost()


def finish(job: Subject, dice: Random) -> Cost:
    """Lets the job finish, so that a system fault can happen while the job ends."""
    job.tell("finish")
    return Cost()


def during_recovery(request: Callable[..., Cost], job: Subject, dice: Random) -> Cost:
    round_ = job.settled["round"]
    cost = (kill := dice.choice([kill_rank, kill_supervisor]))(job, dice)
    if dice.random() < 0.5:
        job.awaits(lambda s: s["phase"] != "Running" or s["round"] > round_, "it to be noticed")
    else:
        # If the request arrives before the report of the kill, the round ends for the request.
        cost = replace(cost, failures=(0, 1))
    is_recovering = len(job.notes("start", round_ + 1)) < job.size
    more = request(job, dice, request.__name__ + " during recovery" * is_recovering)
    if kill is kill_supervisor:  # at its new size the job may continue without that replica
        cost = replace(cost, resizes=max(cost.resizes, regrowth(job).resizes))
    # One new round may handle both faults.
    return cost + Cost(disruptions=(0, more.disruptions[1]), resizes=(0, more.resizes[1]))


def deck(shape: Shape, *, on_cluster: bool) -> list[Blow]:
    """Returns the quick faults that apply to a job of this shape."""
    blows: list[Blow] = [kill_rank, kill_supervisor, evict_supervisor, restart, suspend]
    if shape.backoff_limit >= 0:
        return [kill_rank, *blows]  # any kill may end the job, so no request can follow
    blows += [kill_all_ranks, pause_rank, pause_supervisor, resize, finish]
    blows += [partial(during_recovery, request) for request in (resize, suspend, restart)]
    if shape.trains:
        return [*blows, plant_checkpoint]  # never deleted, as its weights are to be compared
    return [*blows, partial(during_recovery, delete), *[bring_back_supervisor] * (not on_cluster)]


def slow(job: Subject, dice: Random) -> Cost:
    """Injects a fault that only a timeout can end."""
    return (hang if job.shape.hang_timeout else lose_supervisor)(job, dice)
