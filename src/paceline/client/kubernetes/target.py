"""Whether a valid job can run on a cluster at all. It needs no cluster."""

from paceline.api.manifest import Job
from paceline.api.overlay import pod_of
from paceline.errors import FieldError


def check_for_cluster(job: Job) -> list[FieldError]:
    """Raises FieldError, or returns warnings."""
    warnings = []
    for name, role in job.spec.roles.items():
        pod, at = pod_of(job, name), ("spec", "roles", name)
        if not (role.image or pod.main.image):
            raise FieldError(
                at, "has no image, which a cluster needs; add `image`, or pass --image"
            )
        if pod.guessed:
            problem = "is taken as the main container; `mainContainer` can name another"
            warnings.append(FieldError((*at, "template"), f"{pod.main.name} {problem}"))
    return warnings
