"""The changes to one job or to many, for a watch."""

from collections.abc import Iterable, Iterator

from paceline.client.base import Client, Job
from paceline.client.selectors import Selects

Change = tuple[Job, bool]  # with whether it has been deleted


def changes_of(client: Client, job: Job) -> Iterator[Change]:
    """As it is, and then each change until it is deleted."""
    yield job, False
    for update in client.watch(job):
        if update["deleted"] or update["job"] != job:
            yield (job := update["job"]), update["deleted"]


def changes_in(listings: Iterable[list[Job]], selects: Selects) -> Iterator[list[Change]]:
    """For each listing, what differs from the one before."""
    seen: dict[str, Job] = {}
    for jobs in listings:
        present = {job["metadata"]["uid"]: job for job in jobs}
        gone = [(job, True) for uid, job in seen.items() if uid not in present]
        chosen = {uid: job for uid, job in present.items() if selects(job)}
        changed = [(job, False) for uid, job in chosen.items() if seen.get(uid) != job]
        seen = chosen
        yield gone + changed
