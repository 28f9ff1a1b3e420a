"""The ClusterTrainingRuntimes that an installation of Trainer comes with."""

from paceline.formats.trainer.models import GROUP_VERSION
from paceline.json_types import Json

# Their nodes need no sshd, so any image with MPI will do.
_MPI = {"mpi": {"runLauncherAsNode": True}}
# The mlPolicy, and the default image if there is one.
_RUNTIMES: dict[str, tuple[Json, str | None]] = {
    "torch-distributed": ({"torch": {}}, "pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime"),
    "jax-distributed": ({"jax": {}}, None),
    "xgboost-distributed": ({"xgboost": {}}, None),
    "deepspeed-distributed": (_MPI, None),
    "mlx-distributed": (_MPI, None),
}
NAMES = tuple(_RUNTIMES)


def runtime(name: str) -> Json:
    policy, image = _RUNTIMES[name]
    pod = {"spec": {"containers": [{"name": "node", "image": image}]}}
    jobs = [
        {"name": each, "template": {"spec": {"template": pod}}}
        for each in (("launcher", "node") if "mpi" in policy else ("node",))
    ]
    return {
        "apiVersion": GROUP_VERSION,
        "kind": "ClusterTrainingRuntime",
        "metadata": {"name": name},
        "spec": {"mlPolicy": policy, "template": {"spec": {"replicatedJobs": jobs}}},
    }
