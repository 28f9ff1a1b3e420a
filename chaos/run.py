"""Runs episodes of faults over a few concurrent jobs, and then the final checks.

An episode begins with every job training. Each job gets a job fault (`blows`), and all jobs get
one system fault (`weather`). The episode ends when each job trains again or has ended. The seed
determines all faults.
"""

import contextlib
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from random import Random
from typing import TypeVar

import psutil

from chaos import blows, invariants, outages, weather
from chaos.blows import Blow
from chaos.cluster import ClusterSite
from chaos.invariants import Breach, Cost
from chaos.rig import INSIDE
from chaos.site import Site
from chaos.subject import Lost, Shape, Subject
from chaos.tally import Tally
from chaos.waiting import PATIENCE_SECONDS, Stuck, what_stays
from chaos.watch import Watch
from chaos.weather import Weather

T = TypeVar("T")
SHAPES = (
    Shape("trainer", 1, 3, trains=True, devices=0),
    Shape("elastic", 1, 3, spreads=True),
    Shape("rigid", 2, 3, warm=False, spreads=True),
    Shape("frail", 1, 1, backoff_limit=2, warm=False),
    Shape("watched", 1, 2, warm=False, hang_timeout=30),
)
DEVICES = sum(shape.most * shape.devices for shape in SHAPES)
_SLOW_EVERY = 12  # episodes


def dealt(cards: Sequence[T], dice: Random) -> Iterator[T]:
    """Yields all items in random order before it repeats any, so a short run has many kinds."""
    while True:
        yield from dice.sample(cards, len(cards))


class Run:
    def __init__(self, site: Site, tally: Tally, seed: int, *, quick: bool) -> None:
        self._site, self._tally, self._seed, self._quick = site, tally, seed, quick
        self._watch = Watch(site, tally)
        self._numbers = itertools.count(1)
        self._shapes = [replace(s, hang_timeout=None) if quick else s for s in SHAPES]
        self._jobs: dict[Shape, Subject] = {}
        self._resting: dict[Shape, Subject] = {}  # kept to check that they stay ended
        self._all: list[Subject] = []

    def play(self, faults: int, deadline: float) -> None:
        """Runs episodes. No episode starts after `deadline`, which is on the monotonic clock."""
        with self._watch.running():
            episodes = self._episodes()
            while self._tally.faults.total() < faults and time.monotonic() < deadline:
                self._tally.episode += 1
                self._together(partial(self._renew, shape) for shape in self._shapes)
                next(episodes)
            self._wind_up()

    def _dice(self, *purpose: object) -> Random:
        return Random(f"{self._seed} {purpose}")

    def _episodes(self) -> Iterator[None]:
        site = self._site
        decks = {
            shape: dealt(blows.deck(shape, on_cluster=site.on_cluster), self._dice(shape.name))
            for shape in self._shapes
        }
        quick = [*weather.DECK, *[outages.restart_api_server] * site.on_cluster]
        skies = dealt(quick, self._dice("weather"))

        def strike(sky: Weather | None = None) -> None:
            self._strike({shape: next(deck) for shape, deck in decks.items()}, sky or next(skies))

        slow: list[Callable[[], None]] = [
            lambda: self._strike(dict.fromkeys(decks, blows.slow), next(skies)),
            lambda: strike(weather.LONG_PAUSE),
        ]
        if isinstance(site, ClusterSite):
            slow += [partial(self._cut, site, outages.Cut), partial(self._cut, site, outages.Cut)]
            slow += [partial(self._cut, site, outages.OperatorCut)]
        slow_ones = dealt(slow, self._dice("slow"))
        every = _SLOW_EVERY // 2 if site.on_cluster else _SLOW_EVERY
        for number in itertools.count(1):
            strike() if self._quick or number % every else next(slow_ones)()
            yield

    def _strike(self, hand: dict[Shape, Blow], sky: Weather) -> None:
        episode = self._tally.episode
        stages = sky(self._site, self._tally, self._dice("weather", episode))

        def suffer(job: Subject) -> None:
            dice = self._dice(job.shape.name, episode)
            time.sleep(dice.uniform(0, 0.6))
            with self._judged(job):
                cost = hand[job.shape](job, dice)
                if not job.is_deleted:
                    job.settle(cost)

        def go_on() -> None:
            with self._judged(None):
                next(stages, None)

        go_on()
        self._together([go_on, *(partial(suffer, job) for job in self._training())])
        go_on()

    def _cut(self, site: ClusterSite, kind: type[outages.Cut]) -> None:
        cut = kind(site, self._tally, self._dice("cut", self._tally.episode))

        def each(stage: Callable[[Subject], None]) -> None:
            def judged(job: Subject) -> None:
                with self._judged(job):
                    stage(job)

            self._together(partial(judged, job) for job in self._training())

        each(cut.before)
        with self._judged(None), cut.lasting():
            each(cut.during)
        each(cut.after)

    def _training(self) -> list[Subject]:
        return [job for job in self._jobs.values() if not job.ended and not job.is_deleted]

    def _renew(self, shape: Shape) -> None:
        if (old := self._jobs.get(shape)) in self._training():
            return
        if old and not old.is_deleted:
            self._retire(self._resting.get(shape))
            self._resting[shape] = old
        job = self._jobs[shape] = self._subject(shape)
        with self._judged(job):
            job.submit()
            job.settle(blows.latecomers(job, job.size))

    def _subject(self, shape: Shape) -> Subject:
        job = Subject(shape, next(self._numbers), self._site, self._watch, self._tally)
        self._all.append(job)
        return job

    def _retire(self, job: Subject | None) -> None:
        if job and not job.is_deleted:
            with self._judged(job):
                job.status()  # it must still be listed
                job.delete()

    def _finish(self, job: Subject) -> None:
        with self._judged(job):
            job.tell("finish")
            job.settle(Cost())

    def _wind_up(self) -> None:
        self._together(partial(self._finish, job) for job in self._training())
        self._together([self._weigh, self._clear_and_probe])
        for job in self._all:
            job.audit()
        self._tally.broken("", *(Breach("leak", each) for each in what_stays(self._site.leftovers)))

    def _clear_and_probe(self) -> None:
        """Deletes all jobs, and checks for leaked devices with a job that needs every device."""
        self._together(partial(self._retire, job) for job in self._all)
        places = 2 if self._site.on_cluster else 1
        probe = self._subject(Shape("all-devices", places, places, warm=False, devices=DEVICES))
        with self._judged(probe, stuck="leak"):
            probe.submit()
            probe.settle(Cost())
            probe.delete(force=True)

    def _weigh(self) -> None:
        trainers = [job for job in self._all if job.shape.trains and job.ended]
        done = [(job, note) for job in trainers for note in job.notes("done", job.settled["round"])]
        if not done:
            return
        epochs = {str(note["epochs"]) for _, note in done}
        printed = subprocess.check_output(
            [sys.executable, INSIDE / "trainer.py", *epochs], timeout=2 * PATIENCE_SECONDS
        )
        undisturbed = {int(count): weights for count, weights in json.loads(printed).items()}
        for job, note in done:
            self._tally.broken(job.name, *invariants.of_weights(note, undisturbed))
        self._tally.weighed = len({job for job, _ in done})

    @contextlib.contextmanager
    def _judged(self, job: Subject | None, stuck: invariants.Invariant = "stuck") -> Iterator[None]:
        """Records an error as a violation, and replaces the job, whose state is then unknown."""
        try:
            yield
            return
        except Stuck as error:
            breach = Breach(stuck, str(error))
        except Lost as error:
            breach = Breach("lost", str(error))
        except psutil.NoSuchProcess as error:
            breach = Breach("counts", f"process {error.pid} has ended, although it got no fault")
        self._tally.broken(job.name if job else "", breach)
        if job:
            (job.folder / "status.json").write_text(json.dumps(self._watch.status(job.uid)))
            with contextlib.suppress(Stuck):
                job.delete(force=True)

    @staticmethod
    def _together(tasks: Iterable[Callable[[], None]]) -> None:
        with ThreadPoolExecutor(16) as pool:
            for future in [pool.submit(task) for task in tasks]:
                future.result()
