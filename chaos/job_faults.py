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
from chaos.invariants import Cost, Violation
from chaos.jobs import ChaosJob, JobConfig
from chaos.waiting import Stuck, until

JobFault = Callable[[ChaosJob, Random], Cost]
FAILURE = Cost(failures=(1, 1), rounds=1)
DISRUPTION = Cost(disruptions=(1, 1), rounds=1)
# Each round fails until the disk has space for the last checkpoint, which takes a few seconds.
UNWRITTEN_LAST_CHECKPOINT = Cost(failures=(0, 4))
_CHECKPOINTS = "step-*[0-9]"


def resizes_after_loss(job: ChaosJob) -> Cost:
    """Returns the allowed resizes of a job that may continue without a lost replica."""
    return Cost(resizes=(0, int(job.size > job.config.least)))


def resizes_for_late_pods(job: ChaosJob, new: int) -> Cost:
    """Returns the allowed resizes for new pods that start late and join a later round."""
    spare = min(new - 1, job.size - job.config.least) if job.backend.on_cluster else 0
    return Cost(resizes=(0, max(spare, 0)))


def _supervisor(job: ChaosJob, rng: Random) -> psutil.Process:
    return processes.supervisor_of(rng.choice(job.ranks()))


def kill_rank(job: ChaosJob, rng: Random) -> Cost:
    processes.end(rng.choice(job.ranks()))
    job.results.count_fault("kill a rank", job.name)
    return FAILURE


def kill_all_ranks(job: ChaosJob, rng: Random) -> Cost:
    first, *others = job.ranks()
    for rank in others:
        processes.freeze(rank)  # or it might exit by itself before it is killed
    processes.end(first)
    for rank in others:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.end(rank)
    job.results.count_fault("kill every rank", job.name)
    return FAILURE


def kill_supervisor(job: ChaosJob, rng: Random) -> Cost:
    processes.end(_supervisor(job, rng))
    job.results.count_fault("kill a supervisor", job.name)
    return FAILURE + resizes_after_loss(job)


def evict_supervisor(job: ChaosJob, rng: Random) -> Cost:
    processes.end(_supervisor(job, rng), signal.SIGTERM)
    job.results.count_fault("terminate a supervisor", job.name)
    return DISRUPTION + resizes_after_loss(job)


def pause_rank(job: ChaosJob, rng: Random) -> Cost:
    with processes.frozen(rng.choice(job.ranks())):
        job.results.count_fault("stop a rank briefly", job.name)
        time.sleep(rng.uniform(0.1, 2))
    return Cost()


def pause_supervisor(job: ChaosJob, rng: Random) -> Cost:
    with processes.frozen(_supervisor(job, rng)):
        job.results.count_fault("stop a supervisor briefly", job.name)
        time.sleep(rng.uniform(0.1, 2))
    return Cost()


def hang(job: ChaosJob, rng: Random) -> Cost:
    for rank in job.ranks():
        processes.freeze(rank)
    job.results.count_fault("stop every rank permanently", job.name)
    return FAILURE


def lose_supervisor(job: ChaosJob, rng: Random) -> Cost:
    processes.freeze(supervisor := _supervisor(job, rng))
    job.results.count_fault("stop a supervisor permanently", job.name)
    until(lambda: not processes.is_alive(supervisor), "a silent supervisor to be killed")
    return DISRUPTION + resizes_after_loss(job)


def reconnect_old_supervisor(job: ChaosJob, rng: Random) -> Cost:
    """Reconnects a replaced supervisor, as happens after a network partition."""
    old = _supervisor(job, rng)
    command, env = old.cmdline(), old.environ()
    processes.end(old)
    job.results.count_fault("kill a supervisor", job.name)
    job.check_recovery(FAILURE + resizes_after_loss(job))
    with subprocess.Popen(command, env=env, start_new_session=True) as replaced:
        try:
            until(lambda: replaced.poll() is not None, "a replaced supervisor to be refused", 60)
            job.results.count_fault("bring back a replaced supervisor", job.name)
            if replaced.returncode:
                crash = (
                    f"a replaced supervisor ended with {replaced.returncode}, not by being refused"
                )
                job.results.add_violations(job.name, Violation("superseded", crash))
        except Stuck as stuck:
            job.results.add_violations(job.name, Violation("superseded", str(stuck)))
            replaced.kill()
    return Cost()


def publish_old_checkpoint(job: ChaosJob, rng: Random) -> Cost:
    """Publishes a later step of a superseded round, and kills the next round before it saves."""
    successor = job.last_stable["round"] + 1
    job.wait_for(lambda _: any(job.saved.glob(_CHECKPOINTS)), "a checkpoint")
    job.set_flag("hold")
    try:
        cost = kill_rank(job, rng)
        job.wait_for(lambda _: len(job.notes("start", successor)) == job.size, "the next round")
        if whole := sorted(job.saved.glob(_CHECKPOINTS)):
            step = job.notes("start", successor)[0]["resumed"] + 1000
            late = job.saved / f"step-{step:08}-round-{successor - 1}"
            with contextlib.suppress(OSError):  # the disk may be full
                shutil.copytree(whole[-1], late.with_suffix(".partial")).rename(late)
                job.results.count_fault("publish a superseded checkpoint", job.name, late.name)
        processes.end(rng.choice(job.ranks(successor)))
        job.results.count_fault("kill a rank", job.name)
    finally:
        job.set_flag("hold", holds=False)
    return cost + FAILURE


def resize(job: ChaosJob, rng: Random, label: str = "resize") -> Cost:
    old = job.size
    job.size = rng.choice([n for n in range(job.config.least, job.config.most + 1) if n != old])
    job.retry(lambda: job.backend.client.scale(job.name, job.size), "be resized")
    job.results.count_fault(label, job.name, f"to {job.size}")
    return Cost(resizes=(1, 1), rounds=1) + resizes_for_late_pods(job, job.size - old)


def suspend(job: ChaosJob, rng: Random, label: str = "suspend") -> Cost:
    job.retry(lambda: job.backend.client.suspend(job.name), "be suspended")
    job.wait_for(
        lambda status: status["phase"] == "Suspended" and not status["replicas"],
        "it to be suspended",
    )
    job.results.count_fault(label, job.name)
    job.check_released()
    job.retry(lambda: job.backend.client.resume(job.name), "be resumed")
    return DISRUPTION + resizes_for_late_pods(job, job.size)


def restart(job: ChaosJob, rng: Random, label: str = "restart") -> Cost:
    tries = job.retry(lambda: job.backend.client.restart(job.name), "be restarted")
    job.results.count_fault(label, job.name)
    return Cost(disruptions=(1, tries), rounds=1)  # a try that failed may have been stored


def delete(job: ChaosJob, rng: Random, label: str = "delete") -> Cost:
    job.delete(force=rng.random() < 0.3)
    job.results.count_fault(label, job.name)
    return Cost()


def finish(job: ChaosJob, rng: Random) -> Cost:
    """Lets the job finish, so that a system fault can happen while the job ends."""
    job.set_flag("finish")
    return Cost()


def during_recovery(request: Callable[..., Cost], job: ChaosJob, rng: Random) -> Cost:
    round_ = job.last_stable["round"]
    cost = (kill := rng.choice([kill_rank, kill_supervisor]))(job, rng)
    if rng.random() < 0.5:
        job.wait_for(lambda s: s["phase"] != "Running" or s["round"] > round_, "it to be noticed")
    else:
        # If the request arrives before the report of the kill, the round ends for the request.
        cost = replace(cost, failures=(0, 1))
    is_recovering = len(job.notes("start", round_ + 1)) < job.size
    more = request(job, rng, request.__name__ + " during recovery" * is_recovering)
    if kill is kill_supervisor:  # at its new size the job may continue without that replica
        cost = replace(cost, resizes=max(cost.resizes, resizes_after_loss(job).resizes))
    # One new round may handle both faults.
    return cost + Cost(disruptions=(0, more.disruptions[1]), resizes=(0, more.resizes[1]))


def quick_faults(config: JobConfig, *, on_cluster: bool) -> list[JobFault]:
    """Returns the quick faults that apply to a job of this shape."""
    faults: list[JobFault] = [kill_rank, kill_supervisor, evict_supervisor, restart, suspend]
    if config.backoff_limit >= 0:
        return [kill_rank, *faults]  # any kill may end the job, so no request can follow
    faults += [kill_all_ranks, pause_rank, pause_supervisor, resize, finish]
    faults += [partial(during_recovery, request) for request in (resize, suspend, restart)]
    if config.trains:
        return [*faults, publish_old_checkpoint]  # never deleted, as its weights are to be compared
    return [
        *faults,
        partial(during_recovery, delete),
        *[reconnect_old_supervisor] * (not on_cluster),
    ]


def slow(job: ChaosJob, rng: Random) -> Cost:
    """Injects a fault that only a timeout can end."""
    return (hang if job.config.hang_timeout else lose_supervisor)(job, rng)
