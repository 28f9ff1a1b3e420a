"""Tells from its first steps whether a round has started the training over."""

from dataclasses import replace

from paceline.api.status import Baseline, Progress, StartOver, Status

# A bar is drawn at intervals of time, so two starts from nothing may show other first steps.
_TOLERANCE = 0.1  # of the steps that had been made


def with_start_over(status: Status, new: Progress) -> Progress:
    """`new` is about to take the place of `status.progress`."""
    if (known := status.progress) is None:
        return new
    baseline, first_stage, start_over = known.baseline, known.first_stage, known.started_over
    if known.round < new.round:
        baseline = _baseline(known)
        if not (status.incident and status.incident.round >= known.round):
            # That round ended well, so this one is the next stage, such as a wrapper's next call.
            baseline, first_stage = None, first_stage or baseline
    is_told = start_over and start_over.round == new.round
    if baseline and not is_told and _starts_over(_stage_of(new, baseline, first_stage), new):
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
    """The start over that `after` is the first status to show."""
    old, new = (each.progress.started_over if each.progress else None for each in (before, after))
    return new if new and not (old and old.round == new.round) else None


def _stage_of(new: Progress, latest: Baseline, first: Baseline | None) -> Baseline:
    """A wrapper that runs again from its top may be back at its first stage."""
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
    if new.resumed_step is not None:  # the script has said exactly where it stands
        return new.resumed_step == 0
    made = baseline.step - baseline.first_step
    is_behind = new.first_step < baseline.step or (new.first_epoch or 0) < (baseline.epoch or 0)
    return is_behind and new.first_step - baseline.first_step <= max(_TOLERANCE * made, 0)
