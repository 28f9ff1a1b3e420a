"""Parses steps from lines of output, and decides which of them count the training's steps."""

import contextlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from paceline.protocol.progress import MAX_METRICS, MAX_STEP, Confidence, StepCount

_RIVAL_ADVANCES = 2


@dataclass(frozen=True)
class Reading:
    step: int | None = None
    total: int | None = None
    weight: int = Confidence.EPOCHS
    epoch: int | None = None
    epochs: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    has_loss: bool = False
    not_finite: str = ""  # the name of a metric that is left out of `metrics` for that reason
    from_zero: bool = False  # its epochs are known to be numbered so
    unlabelled: bool = False  # evaluation would look the same
    nested: bool = False  # a bar that is drawn below another
    blank: bool = False  # a bar as it is drawn before any work


def _compile(pattern: str) -> re.Pattern[str]:
    number = r"(?:\d{1,3}(?:,\d{3}){1,4}|\d{1,15})(?![\w%]|\.\d|:\d)"
    return re.compile(pattern.replace("<N>", number), re.IGNORECASE | re.ASCII)


_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_UP = "\x1b[A"
_OF = r"\]?\s*(?:/|of)\s*"
_TQDM = _compile(
    r"(?:\| *(?P<step>\d{1,15})/(?:(?P<total>\d{1,15})|\?)|\b(?P<count>\d{1,15})it) "
    r"\[[\d:]+(?:<[\d:?]+)?, +(?P<rate>[\d.]+|\?) ?"
    r"(?:(?:it|step|batch|epoch)\w*/s|s/(?:it|step|batch|epoch))"
)
_RICH = _compile(  # Lightning's, whose second number is that of the last epoch
    r"Epoch (?P<epoch>\d{1,9})(?:/(?P<last>\d{1,9}))? [^\w]+"
    r"(?P<step>\d{1,15})/(?P<total>\d{1,15}) \d+:\d\d:\d\d"
)
_KERAS = _compile(r"^ *(?P<step>\d{1,15})/(?:(?P<total>\d{1,15})|Unknown) .*(?:s/step|\] - ETA)")
_BRACKETS = _compile(
    r"\b(?:epoch|train)(?:\(train\))?[ :\[]*(?P<epoch>\d{1,9})(?:/(?P<epochs>\d{1,9}))?\]? *"
    r"\[ *(?P<step><N>)/ *(?P<total><N>)"
)
_WORD = _compile(
    r"(?:(?<![\w/-])(?:step|iter|iteration|batch(?=\W+\d+\s*(?:/|of)))(?:\(train\))?"
    r"|(?:global|train|training)[_/]step|num_updates)"
    rf"""['"]?\s*+[:=#]?[\s\[]*+(?P<step><N>)(?:{_OF}(?P<total><N>))?"""
)
_BOOSTING = _compile(r"^(?:\[[\d:]+\] )?\[(?P<step>\d{1,15})\]\t\S+:[-\d]")
_EPOCH = _compile(
    rf"""(?<![\w-])epoch['"]?\s*+[:=#]?[\s\[]*+(?P<epoch><N>)(?:{_OF}(?P<epochs><N>))?"""
)
_LOSS = _compile(
    r"""(?<![\w/])(?:train\w{0,3}[_/])?loss['"]?\s*+[:=]?\s*+(?:tensor\(|['"])?"""
    r"(?P<loss>-?\d+(?:\.\d+)?(?:e[-+]?\d+)?|-?(?:nan|inf(?:inity)?)\b)"
)
_TRAINING = _compile(r"train|epoch|step|iter|loss")
_EVALUATION = _compile(
    r"\b(?:val|valid|validat\w+|eval|evaluat\w+|test|testing|sanity|predict\w*|inference)\b(?![./])"
)
# Words that make a number a setting or a remark, or that of some other work.
_NOT_A_STEP = _compile(
    r"\b(?:\w*load(?:s|ed|ing)?|resum\w+|restor\w+|sav(?:e|es|ed|ing)|checkpoint\w*|generat\w+|map"
    r"|tokeniz\w+|split|max|num|total|every|per|after|from|until|best|\w*error)\b(?![./])"
)


def _number(text: str | None) -> int | None:
    return int(text.replace(",", "")) if text else None


def first_not_finite(metrics: Mapping[str, float]) -> str:
    """Names a metric that shows a diverged training. Only the loss may not be infinite."""
    for name, value in metrics.items():
        if math.isnan(value) or (name == "loss" and math.isinf(value)):
            return name
    return ""


def _with_metrics(reading: Reading, texts: dict[str, str | None]) -> Reading:
    numbers = {}
    for name, text in list(texts.items())[:MAX_METRICS]:
        with contextlib.suppress(ValueError):
            numbers[name[:64]] = float(text or "")
    finite = {name: value for name, value in numbers.items() if math.isfinite(value)}
    return replace(reading, metrics=finite, not_finite=first_not_finite(numbers))


def read_with_pattern(pattern: re.Pattern[str], line: str) -> Reading | None:
    """Parses a line by `progressPattern`. The step is the group `step`, or the first unnamed."""
    if not (found := pattern.search(_CONTROL.sub("", line))):
        return None
    named = found.groupdict()
    unnamed = set(range(1, pattern.groups + 1)) - set(pattern.groupindex.values())
    texts = [named.pop(name, None) for name in ("step", "total", "epoch", "epochs")]
    if "step" not in pattern.groupindex and unnamed:
        texts[0] = found[min(unnamed)]
    digits = [re.sub(r"[\s,_]", "", text or "") for text in texts]
    step, total, epoch, epochs = (
        int(d) if re.fullmatch("[0-9]{1,15}", d) else None for d in digits
    )
    if step is None:
        return None
    return _with_metrics(Reading(step, total or None, Confidence.PATTERN, epoch, epochs), named)


def _read_bar(bar: re.Match[str], epoch: re.Match[str] | None, loss: bool) -> Reading | None:
    line = bar.string
    label = re.sub(r"\d{1,3}%$", "", line[: bar.start()].partition("|")[0]).strip(": ")
    step, total = int(bar["step"] or bar["count"]), _number(bar["total"]) or None
    blank = bar["rate"] == "?"
    if _EVALUATION.search(label) or _NOT_A_STEP.search(label) or (blank and step):
        return None
    if label.lower() in ("epoch", "epochs"):
        return Reading(step, total, Confidence.EPOCHS, step, total, from_zero=True, blank=blank)
    if not (loss or _TRAINING.search(label) or (total and not label)):
        return None
    return Reading(
        step,
        total,
        Confidence.WITH_LOSS if loss else Confidence.NAMED if label else Confidence.BAR,
        _number(epoch and epoch["epoch"]),
        _number(epoch and epoch["epochs"]),
        from_zero="v_num=" in line,  # Lightning's
        unlabelled=not (label or loss),
        blank=blank,
    )


def _read_step(
    line: str, epoch: re.Match[str] | None, loss: re.Match[str] | None
) -> Reading | None:
    weight = Confidence.WITH_LOSS if loss else Confidence.NAMED
    if "|" in line or "it [" in line:
        if bar := _TQDM.search(line):
            return _read_bar(bar, epoch, bool(loss))
        if "%|" in line:
            return None
    if found := _RICH.search(line):
        step, total, number = map(int, found.group("step", "total", "epoch"))
        epochs = int(found["last"]) + 1 if found["last"] else None
        return Reading(step, total, weight, number, epochs, from_zero=True, blank=not step)
    if found := _KERAS.search(line):
        step, of = int(found["step"]), _number(found["total"])
        return Reading(step, of, weight, unlabelled=True) if loss else None
    if found := _BOOSTING.search(line):
        return Reading(int(found["step"]), None, weight)
    found = _BRACKETS.search(line) or _WORD.search(line) or (epoch if loss else None)
    if not found or _NOT_A_STEP.search(line, 0, found.start()):
        return None
    if found is epoch:
        number, epochs = _number(found["epoch"]) or 0, _number(found["epochs"])
        return Reading(number, epochs, Confidence.EPOCHS, number, epochs)
    if _EVALUATION.search(line, 0, max(found.start(), loss.start()) if loss else len(line)):
        return None
    parts = (epoch.groupdict() if epoch else {}) | found.groupdict()
    step, of = _number(parts["step"]) or 0, _number(parts["total"]) or None
    return Reading(step, of, weight, _number(parts.get("epoch")), _number(parts.get("epochs")))


def read(line: str) -> Reading:
    """Parses a line in a common format. A line with no step may still give the epoch or loss."""
    text = _CONTROL.sub("", line)
    epoch, loss = _EPOCH.search(text), _LOSS.search(text)
    if (reading := _read_step(text, epoch, loss)) is None:
        reading = Reading()
        if epoch and not _NOT_A_STEP.search(text, 0, epoch.start()):
            reading = Reading(epoch=_number(epoch["epoch"]), epochs=_number(epoch["epochs"]))
    if loss and not _EVALUATION.search(text, 0, loss.start()):
        reading = _with_metrics(replace(reading, has_loss=True), loss.groupdict())
    return replace(reading, nested=True) if line.endswith(_UP) else reading


@dataclass
class _Series:
    """A sequence of readings that belong to one counter in the script."""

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

    def advance(self, reading: Reading, step: int, epoch: int | None) -> bool:
        """Adds the reading. Returns False if it does not continue this series."""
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

    def is_replaced_by(self, rival: "_Series", reading: Reading) -> bool:
        if self.of_epochs != rival.of_epochs:
            return self.of_epochs or not self.advances
        if not self.advances and not self.has_loss:
            return not reading.nested and (rival.weight >= self.weight or rival.advances > 0)
        if rival.weight < self.weight or (reading.unlabelled and (reading.nested or self.has_loss)):
            return False
        is_over = self.total is not None and self.step >= self.total and not self.has_loss
        return is_over or rival.advances >= _RIVAL_ADVANCES


class StepCounter:
    """Picks the training's steps from a rank's readings. What it learns holds for later rounds."""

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
        follows = reading.step is not None and self._advance(reading, reading.step)
        # As Hugging Face prints it, the loss is on a line of its own.
        comments = reading.has_loss and reading.weight == Confidence.EPOCHS
        if (series := self._series) is None or not (follows or comments):
            return None
        series.has_loss |= reading.has_loss
        if reading.has_loss or reading.metrics or reading.not_finite:
            self._metrics, self._not_finite = reading.metrics, reading.not_finite
        return self._count(series)

    def _advance(self, reading: Reading, step: int) -> bool:
        series, rival = self._series, self._rival
        if reading.weight == Confidence.EPOCHS and not reading.from_zero:
            step += 1 - self._first_epoch  # such a line comes when its epoch is done
        before = series.advances if series else 0
        if series and series.advance(reading, step, self._epoch):
            self._rival = rival if series.advances == before else None
            self._known = {series.total: (series.wraps, series.length)}
            return True
        if reading.blank:
            return False
        if not (rival and rival.advance(reading, step, self._epoch)):
            wraps, length = self._known.get(reading.total, (None, reading.total or 0))
            of_epochs = reading.weight == Confidence.EPOCHS
            rival = _Series(
                reading.total, of_epochs, reading.weight, step, self._epoch, wraps, length
            )
        if series and not series.is_replaced_by(rival, reading):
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
