"""Follows the training's count through a rank's output, past all else that counts there."""

from dataclasses import dataclass, replace

from paceline.protocol.progress import MAX_STEP, Confidence, StepCount

from .parser import Reading

_RIVAL_ADVANCES = 2


@dataclass
class _Series:
    """Readings that follow one another."""

    total: int | None
    of_epochs: bool
    weight: int
    step: int  # as it was printed
    epoch: int | None
    wraps: bool | None  # whether it starts again in each epoch; None until that has been seen
    length: int
    laps: int = 0
    advances: int = 0
    has_loss: bool = False

    def follow(self, reading: Reading, step: int, epoch: int | None) -> bool:
        """False if the reading is not this series' next."""
        if (reading.total, reading.weight == Confidence.EPOCHS) != (self.total, self.of_epochs):
            return False
        next_epoch = epoch != self.epoch
        if step < self.step:
            wrapped = self.total and self.step >= max(self.total / 2, 2 * step)
            if self.of_epochs or not (next_epoch or wrapped):
                return False
            self.laps, self.wraps = self.laps + 1, True
            self.length = max(self.length, self.step)
        elif step > self.step and next_epoch and self.wraps is None:
            self.wraps = False
        self.advances += step != self.step or next_epoch
        self.step, self.epoch, self.weight = step, epoch, max(self.weight, reading.weight)
        return True

    def gives_way(self, rival: "_Series", reading: Reading) -> bool:
        if self.of_epochs != rival.of_epochs:
            return self.of_epochs or not self.advances
        if not self.advances and not self.has_loss:
            return not reading.nested and (rival.weight >= self.weight or rival.advances > 0)
        if rival.weight < self.weight or (reading.unlabelled and (reading.nested or self.has_loss)):
            return False
        is_over = self.total is not None and self.step >= self.total and not self.has_loss
        return is_over or rival.advances >= _RIVAL_ADVANCES


class Counter:
    """What it learns of a script's ways holds for later rounds too."""

    def __init__(self) -> None:
        self._first_epoch = 1
        self._known: dict[int | None, tuple[bool | None, int]] = {}
        self.restart()

    def restart(self) -> None:
        self.false_starts = 0  # how often what it had counted turned out to be something else
        self._series: _Series | None = None
        self._rival: _Series | None = None
        self._epoch: int | None = None
        self._epochs: int | None = None
        self._metrics: dict[str, float] = {}
        self._not_finite = ""
        self._nested_total: int | None = None

    def add(self, reading: Reading) -> StepCount | None:
        if reading.nested:
            self._nested_total = reading.total
        elif reading.total and reading.total == self._nested_total:
            reading = replace(reading, nested=True)  # the move of the cursor is yet to come
        if reading.epoch is not None:
            self._epoch, self._epochs = reading.epoch, reading.epochs or self._epochs
            if reading.from_zero or reading.epoch == 0:
                self._first_epoch = 0
        follows = reading.step is not None and self._follow(reading, reading.step)
        # As Hugging Face prints it, the loss is on a line of its own.
        comments = reading.has_loss and reading.weight == Confidence.EPOCHS
        if (series := self._series) is None or not (follows or comments):
            return None
        series.has_loss |= reading.has_loss
        if reading.has_loss or reading.metrics or reading.not_finite:
            self._metrics, self._not_finite = reading.metrics, reading.not_finite
        return self._count(series)

    def _follow(self, reading: Reading, step: int) -> bool:
        series, rival = self._series, self._rival
        if reading.weight == Confidence.EPOCHS and not reading.from_zero:
            step += 1 - self._first_epoch  # such a line comes when its epoch is done
        before = series.advances if series else 0
        if series and series.follow(reading, step, self._epoch):
            self._rival = rival if series.advances == before else None
            self._known = {series.total: (series.wraps, series.length)}
            return True
        if reading.blank:
            return False
        if not (rival and rival.follow(reading, step, self._epoch)):
            wraps, length = self._known.get(reading.total, (None, reading.total or 0))
            of_epochs = reading.weight == Confidence.EPOCHS
            rival = _Series(
                reading.total, of_epochs, reading.weight, step, self._epoch, wraps, length
            )
        if series and not series.gives_way(rival, reading):
            self._rival = rival
            return False
        if series and not series.has_loss and (not series.advances or series.weight < rival.weight):
            self.false_starts += 1
        self._series, self._rival = rival, None
        return True

    def _count(self, series: _Series) -> StepCount:
        epoch = None if series.epoch is None else series.epoch + 1 - self._first_epoch
        wraps = bool(series.total and epoch) if series.wraps is None else series.wraps
        step, total, length = series.step, series.total, None
        if wraps and not series.of_epochs:
            length = series.length
            series.laps = max(series.laps, (epoch or 1) - 1)
            step, total = series.laps * length + step, self._epochs and self._epochs * length
        step = min(step, MAX_STEP)
        return StepCount(
            step,
            total if total and step <= total <= MAX_STEP else None,
            series.weight,
            epoch if epoch and epoch <= (self._epochs or epoch) else None,
            self._epochs,
            length or None,
            self._metrics,
            anchored=not series.laps or epoch is not None,
            not_finite=self._not_finite,
        )
