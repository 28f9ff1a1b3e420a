"""Makes a job's progress out of what its supervisors have seen."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from paceline.api.status import NotFinite, Progress, Slot, Status
from paceline.diagnosis.stragglers import stragglers
from paceline.lifecycle.start_over import with_start_over
from paceline.protocol.progress import MAX_METRICS, RankProgress, ReplicaProgress

# The rate is that of about the last minute, or of the last few reports where they are rarer.
_RATE_SECONDS, _RATE_REPORTS = 60.0, 8
_NAME_CHARACTERS = 200


def measure(status: Status, paces: Mapping[Slot, ReplicaProgress]) -> Progress | None:
    """`paces` are all of one round. Measuring again from the result changes nothing."""
    known = status.progress
    round_ = next((pace.round for pace in paces.values()), 0)
    traces = [(slot, trace) for slot, pace in paces.items() for trace in pace.traces]
    if not traces or (known and known.round > round_):
        return known
    alike = _of_the_training(traces)
    lead = max((trace for _, trace in alike), key=lambda trace: (trace.count.step, -trace.time))
    first = min((trace for _, trace in alike), key=lambda trace: trace.first_time)
    same = known if known and known.round == round_ else None
    if same and round(lead.time, 3) < same.time and lead.count.total == same.total:
        return same  # the replica that leads has not found a new controller yet
    count, group = lead.count, status.group if status.round == round_ else None
    # A helper, or the one rank that prints, may be alone in having them.
    metrics = count.metrics or next((t.count.metrics for _, t in alike if t.count.metrics), {})
    progress = Progress(
        round=round_,
        step=count.step,
        time=round(lead.time, 3),
        first_step=first.first_step,
        first_time=round(first.first_time, 3),
        total=count.total,
        epoch=count.epoch,
        epochs=count.epochs,
        epoch_steps=count.epoch_steps,
        stride=lead.stride or None,
        replicas=len(group.present - group.standing("held")) if group else len(paces),
        resumed_step=first.resumed,
        metrics={name[:64]: metrics[name] for name in list(metrics)[:MAX_METRICS]},
        stragglers=stragglers(alike),
        not_finite=_not_finite(trace for _, trace in alike),
        first_epoch=first.first_epoch,
        weight=int(count.weight),
    )
    if same and not group:
        progress = replace(progress, replicas=same.replicas)
    if same and same.rate is not None and status.group and status.group.version:
        # A member that has restarted alone knows only of its own turn.
        progress = replace(progress, first_step=same.first_step, first_time=same.first_time)
    earlier = _earlier_step(status, progress) if count.anchored else None
    progress = replace(progress, rate=_rate(same, progress), earlier_step=earlier)
    return with_start_over(status, progress)


def _not_finite(traces: Iterable[RankProgress]) -> NotFinite | None:
    if not (found := [trace.not_finite for trace in traces if trace.not_finite]):
        return None
    step, what = min(found)
    return NotFinite(step, f"{what[:_NAME_CHARACTERS]} has been NaN or infinite since step {step}")


def _of_the_training(traces: list[tuple[Slot, RankProgress]]) -> list[tuple[Slot, RankProgress]]:
    """A rank that prints no steps may still be showing a bar of its preparations."""
    surest = max((trace for _, trace in traces), key=lambda trace: (trace.count.weight, trace.time))
    kind = surest.count.weight, surest.count.total
    return [each for each in traces if (each[1].count.weight, each[1].count.total) == kind]


def _rate(known: Progress | None, new: Progress) -> float | None:
    if known and (known.step, known.time, known.replicas) == (new.step, new.time, new.replicas):
        return known.rate
    if known is None or known.first_time != new.first_time:
        step, time, rate = new.first_step, new.first_time, None
    elif known.replicas != new.replicas or known.step > new.step:
        return None
    else:
        step, time, rate = known.step, known.time, known.rate
    seconds = new.time - time
    if seconds <= 0 or new.step <= step:
        return rate
    horizon = max(_RATE_SECONDS, _RATE_REPORTS * (new.stride or 1) / rate) if rate else 0
    past = max(min(time - new.first_time, horizon), 0)
    return float(f"{((rate or 0) * past + new.step - step) / (past + seconds):.4g}")


def _earlier_step(status: Status, new: Progress) -> int | None:
    if (known := status.progress) is None:
        return None
    earlier = known.earlier_step
    if known.round < new.round:
        if not (status.incident and status.incident.round >= known.round):
            return None  # that round ended well, so this one is another piece of work
        earlier = max(known.step, earlier or 0)
    if earlier and known.round < new.round and known.epoch_steps and new.epoch_steps:
        # At another size an epoch has another number of steps.
        return earlier * new.epoch_steps // known.epoch_steps
    return earlier
