"""Keeps snapshots of local jobs' Python code. Files that are equal are stored once."""

import asyncio
import contextlib
import os
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator

from paceline.api.manifest import Job
from paceline.api.submission import Submission
from paceline.backends.local.check import runnable
from paceline.backends.local.template import render
from paceline.errors import PacelineError
from paceline.home import Home
from paceline.supervisor.inside.startup.pinned_snapshot import CURRENT, DIRECTORY, Damaged, Snapshot
from paceline.supervisor.pinning import snapshot
from paceline.supervisor.pinning.search_paths import search_paths_of
from paceline.supervisor.pinning.snapshot import ObjectStore, SearchPaths, SnapshotRef


class LocalCode:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._objects = ObjectStore(os.path.join(home.state, "code"))
        # The files in a replica's scratch directory, such as a ConfigMap's, belong to the job.
        self._state = f"{os.path.realpath(home.state)}/"
        self._roots: dict[str, dict[str, str]] = {}  # by job, and then by generation
        self._current: dict[str, str] = {}
        self._users: Counter[str] = Counter()  # of each entry: snapshots, or directories in them
        self._inside: dict[str, list[str]] = {}
        self._unused: set[str] = set()
        self._takers = 0

    def load(self, uids: Iterable[str]) -> None:
        """Reads the snapshots of these jobs, and removes what a crash has left behind."""
        for uid in uids:
            for name in _names_in(directory := self._home.code_folder(uid)):
                if not name.startswith(CURRENT):
                    with contextlib.suppress(Damaged):
                        self._hold(uid, name, Snapshot(f"{directory}/{name}").root)
        self._unused = {
            name.removesuffix(".bytecode") for name in _names_in(self._objects.directory)
        }
        self._remove_unused()

    @contextlib.asynccontextmanager
    async def taking(self, jobs: list[tuple[Job, Submission]]) -> AsyncIterator[list[SnapshotRef]]:
        """Yields a snapshot of each job's code. Attach the snapshots before the block ends."""
        taken: dict[SearchPaths, SnapshotRef] = {}  # the jobs of one request mostly share code
        self._takers += 1
        try:
            with _explained():
                found = await asyncio.to_thread(lambda: [self._take(*job, taken) for job in jobs])
            yield found
        finally:
            self._takers -= 1
            for each in taken.values():
                self._acquire(DIRECTORY + each.root)
                self._release(DIRECTORY + each.root)
            self._remove_unused()

    def attach(self, uid: str, token: str, taken: SnapshotRef) -> None:
        """Gives a snapshot to a job. A repeated request keeps the snapshot of the first request."""
        name = snapshot.generation(token)
        if name not in self._roots.get(uid, {}):
            with _explained():
                directory = f"{self._home.code_folder(uid)}/{name}"
                snapshot.attach(directory, taken, self._objects, exempt=self._state)
                self._hold(uid, name, taken.root)

    def follow(self, uid: str, token: str, wanted: str) -> None:
        """Makes the snapshot of `token` current, and removes all others except that of `wanted`."""
        name, directory = snapshot.generation(token), self._home.code_folder(uid)
        if self._current.get(uid) != name and name in self._roots.get(uid, {}):
            snapshot.make_current(directory, name)
            self._current[uid] = name
        for old in self._roots.get(uid, {}).keys() - {name, snapshot.generation(wanted)}:
            shutil.rmtree(f"{directory}/{old}", ignore_errors=True)
            self._release(DIRECTORY + self._roots[uid].pop(old))
            self._remove_unused()

    def drop(self, uid: str) -> None:
        shutil.rmtree(self._home.code_folder(uid), ignore_errors=True)
        self._current.pop(uid, None)
        for root in self._roots.pop(uid, {}).values():
            self._release(DIRECTORY + root)
        self._remove_unused()

    def _hold(self, uid: str, name: str, root: str) -> None:
        self._acquire(DIRECTORY + root)
        self._roots.setdefault(uid, {})[name] = root

    def _acquire(self, entry: str) -> None:
        if not self._users[entry] and entry.startswith(DIRECTORY):
            self._inside[entry] = []
            with contextlib.suppress(Damaged):  # the job reports this when it reads the file
                self._inside[entry] = self._objects.inside(entry)
            for inner in self._inside[entry]:
                self._acquire(inner)
        self._users[entry] += 1

    def _release(self, entry: str) -> None:
        self._users[entry] -= 1
        if not self._users[entry]:
            del self._users[entry]
            self._unused.add(entry.removeprefix(DIRECTORY))
            for inner in self._inside.pop(entry, ()):
                self._release(inner)

    def _remove_unused(self) -> None:
        """Removes unused objects, unless a snapshot is being taken that may need them."""
        while self._unused and not self._takers:
            name = self._unused.pop()
            if name not in self._users and DIRECTORY + name not in self._users:
                shutil.rmtree(f"{self._objects.directory}/{name}.bytecode", ignore_errors=True)
                with contextlib.suppress(OSError):
                    os.unlink(f"{self._objects.directory}/{name}")

    def _take(
        self, job: Job, submission: Submission, taken: dict[SearchPaths, SnapshotRef]
    ) -> SnapshotRef:
        renderings = (render(job, r, 0, submission, "/scratch") for r in runnable(job).spec.roles)
        places = snapshot.merged(
            search_paths_of(each["command"], submission.env | each["env"], each["cwd"])
            for rendering in renderings
            for each in (rendering.main, *rendering.helpers)
        )
        if places not in taken:
            taken[places] = snapshot.take(
                places, self._objects, wanted=lambda path: not path.startswith(self._state)
            )
        return taken[places]


def _names_in(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except FileNotFoundError:
        return []


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PacelineError(f"cannot keep a copy of the job's Python code: {error}") from None
