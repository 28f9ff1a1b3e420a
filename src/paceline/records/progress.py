"""Computes a job's progress from its supervisors' reports, and detects a start over."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from paceline.api.status import Baseline, NotFinite, Progress, Slot, StartOver, Status
from paceline.diagnosis.stragglers import stragglers
from paceline.protocol.progress import MAX_METRICS, RankProgress, ReplicaProgress

# The rate is that of about the last minute, or of the last few reports where they are rarer.
_RATE_SECONDS, _RATE_REPORTS = 60.0, 8
_NAME_CHARACTERS = 200
# A progress bar is drawn at intervals, so two starts from step 0 may show different first steps.
_TOLERANCE = 0.1  # of the steps that had been made


def measure(status: Status, paces: Mapping[Slot, ReplicaProgress]) -> Progress | None:
    """Returns the job's progress, from the `paces` of one round. It is idempotent."""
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
        return same  # the replica that leads has not reconnected yet
    count, group = lead.count, status.group if status.round == round_ else None
    absent = group.absent | group.spares if group else set()  # their reports are outdated
    # A helper, or the one rank that prints, may be the only source of metrics.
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
        replicas=len(group.present - group.held) if group else len(paces),
        resumed_step=first.resumed,
        metrics={name[:64]: metrics[name] for name in list(metrics)[:MAX_METRICS]},
        stragglers=stragglers([each for each in alike if each[0] not in absent]),
        not_finite=_not_finite(trace for _, trace in alike),
        first_epoch=first.first_epoch,
        weight=int(count.weight),
    )
    if same and not group:
        progress = replace(progress, replicas=same.replicas)
    if same and group and group.version and (same.rate is not None or group.in_place):
        # A member that has restarted alone, or has joined, knows only its own attempt.
        progress = replace(progress, first_step=same.first_step, first_time=same.first_time)
        progress = replace(progress, resumed_step=same.resumed_step, first_epoch=same.first_epoch)
    earlier = _earlier_step(status, progress) if count.anchored else None
    progress = replace(progress, rate=_rate(same, progress), earlier_step=earlier)
    return _with_start_over(status, progress)


def _not_finite(traces: Iterable[RankProgress]) -> NotFinite | None:
    if not (found := [trace.not_finite for trace in traces if trace.not_finite]):
        return None
    step, what = min(found)
    return NotFinite(step, f"{what[:_NAME_CHARACTERS]} has been NaN or infinite since step {step}")


def _of_the_training(traces: list[tuple[Slot, RankProgress]]) -> list[tuple[Slot, RankProgress]]:
    """Leaves out the ranks that count something else, such as the preparation of data."""
    most_reliable = max(
        (trace for _, trace in traces), key=lambda trace: (trace.count.weight, trace.time)
    )
    kind = most_reliable.count.weight, most_reliable.count.total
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


def _was_interrupted(status: Status, round_: int) -> bool:
    incident = status.incident
    return bool(
        incident
        and (incident.round > round_ or (incident.round == round_ and not incident.in_place))
    )


def _earlier_step(status: Status, new: Progress) -> int | None:
    if (known := status.progress) is None:
        return None
    earlier = known.earlier_step
    if known.round < new.round:
        if not _was_interrupted(status, known.round):
            return None  # that round succeeded, so this round is another stage
        earlier = max(known.step, earlier or 0)
    if earlier and known.round < new.round and known.epoch_steps and new.epoch_steps:
        # At another size an epoch has another number of steps.
        return earlier * new.epoch_steps // known.epoch_steps
    return earlier


def _with_start_over(status: Status, new: Progress) -> Progress:
    """Compares `new` with `status.progress`, and marks a round that started over."""
    if (known := status.progress) is None:
        return new
    baseline, first_stage, start_over = known.baseline, known.first_stage, known.started_over
    if known.round < new.round:
        baseline = _baseline(known)
        if not _was_interrupted(status, known.round):
            # That round succeeded, so this round is the next stage, such as a wrapper's next call.
            baseline, first_stage = None, first_stage or baseline
    is_reported = start_over and start_over.round == new.round
    if baseline and not is_reported and _starts_over(_stage_of(new, baseline, first_stage), new):
        message = (
            f"round {new.round} started over at step {new.first_step}, although the job had "
            f"reached step {baseline.step}; "
        )
        if new.resumed_step is None:
            message += "the script did not resume, and may overwrite its earlier checkpoints"
        else:
            message += "no saved state was found"
        start_over = StartOver(new.round, new.first_time, new.first_step, baseline.step, message)
    return replace(new, baseline=baseline, first_stage=first_stage, started_over=start_over)


def new_start_over(before: Status, after: Status) -> StartOver | None:
    """Returns the start over that `after` is the first status to show."""
    old, new = (each.progress.started_over if each.progress else None for each in (before, after))
    return new if new and not (old and old.round == new.round) else None


def _stage_of(new: Progress, latest: Baseline, first: Baseline | None) -> Baseline:
    """A wrapper that runs again from its beginning may be back at its first stage."""
    return first if first and new.total and new.total == first.total != latest.total else latest


def _baseline(known: Progress) -> Baseline | None:
    if known.epoch_steps and known.epoch is None:
        return None  # it counts within epochs that it does not name, so every start looks alike
    origin = known.baseline if known.baseline and known.baseline.weight == known.weight else known
    return Baseline(
        first_step=origin.first_step,
        first_epoch=origin.first_epoch,
        step=known.step,
        epoch=known.epoch,
        total=known.total,
        weight=known.weight,
        replicas=known.replicas,
    )


def _starts_over(baseline: Baseline, new: Progress) -> bool:
    if new.weight != baseline.weight:
        return False  # this is a count of something else, such as the preparation of data
    totals = {new.total, baseline.total} - {None}
    if len(totals) > 1 and new.replicas == baseline.replicas:
        return False  # it counts only the steps that are left
    if (new.first_epoch or 0) > (baseline.first_epoch or 1):
        return False
    if new.resumed_step is not None:  # the script has reported its exact step
        return new.resumed_step == 0
    made = baseline.step - baseline.first_step
    is_behind = new.first_step < baseline.step or (new.first_epoch or 0) < (baseline.epoch or 0)
    return is_behind and new.first_step - baseline.first_step <= max(_TOLERANCE * made, 0)
