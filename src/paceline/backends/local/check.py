"""Checks whether a valid job can run on this machine. It needs no controller."""

from paceline.api.manifest import Job
from paceline.api.overlay import pod_of
from paceline.api.submission import Submission
from paceline.backends.local.template import render
from paceline.errors import FieldError
from paceline.frameworks.pytorch import check_one_machine

# Without a limit, a typing error could overload the machine.
MAX_RANKS = 1024


def runnable(job: Job) -> Job:
    """Returns the job without the helper roles that have only an image and no command."""
    roles = {n: r for n, r in job.spec.roles.items() if not r.helper or pod_of(job, n).command}
    return job.with_spec(roles=roles)


def check_size(job: Job, sizes: dict[str, int]) -> None:
    roles = job.spec.roles
    ranks = {
        name: (sizes.get(name, role.replicas) + (role.spares or 0)) * role.processes
        for name, role in roles.items()
    }
    if (total := sum(ranks.values())) > MAX_RANKS:
        raise FieldError(
            ("spec", "roles", max(ranks, key=ranks.__getitem__), "replicas"),
            f"the job would have {total} ranks; the limit on one machine is {MAX_RANKS}",
        )


def check_locally(job: Job, submission: Submission) -> list[FieldError]:
    """Returns warnings, or raises FieldError if the job cannot run here."""
    check_one_machine(job, submission.env)
    roles = runnable(job).spec.roles
    check_size(job, {name: role.most for name, role in roles.items() if job.spec.autoscale})
    why = "is skipped: it has no command, and an image's entrypoint is not known locally"
    skipped = [FieldError(("spec", "roles", n), why) for n in job.spec.roles if n not in roles]
    return skipped + [
        each for name in roles for each in render(job, name, 0, submission, "/scratch").warnings
    ]
