"""Tasks of flytekit's three Kubeflow plugins. `save` serialises them, as `pyflyte package` does."""

import sys
from datetime import timedelta
from pathlib import Path

from flytekit import Resources, task
from flytekitplugins import kfmpi, kfpytorch, kftensorflow


@task(task_config=kfpytorch.Elastic(nnodes=2, nproc_per_node=1, start_method="fork"))
def elastic(steps: int) -> float:
    """Each rank sees one point of the line y = 3x - 1, so neither could find it alone."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    x = torch.tensor([float(dist.get_rank() * 2 - 1), 1.0])
    weights = torch.zeros(2, requires_grad=True)
    for _ in range(steps):
        (gradient,) = torch.autograd.grad((weights @ x - (3 * x[0] - 1)) ** 2, weights)
        dist.all_reduce(gradient)
        weights.data -= 0.1 * gradient
    print(f"rank {dist.get_rank()} learned {weights.tolist()}", flush=True)
    dist.destroy_process_group()
    return weights[0].item()


@task(
    task_config=kfpytorch.PyTorch(
        worker=kfpytorch.Worker(
            replicas=2,
            limits=Resources(gpu="1"),
            restart_policy=kfpytorch.RestartPolicy.FAILURE,
        ),
        run_policy=kfpytorch.RunPolicy(kfpytorch.CleanPodPolicy.ALL, backoff_limit=4),
    ),
    requests=Resources(cpu="2"),
    timeout=timedelta(hours=1),
)
def pytorch() -> None:
    pass


@task(
    task_config=kftensorflow.TfJob(
        chief=kftensorflow.Chief(replicas=1),
        ps=kftensorflow.PS(replicas=2, image="servers:1"),
        worker=kftensorflow.Worker(replicas=3),
        evaluator=kftensorflow.Evaluator(replicas=1),
    ),
    environment={"RATE": "0.1"},
    retries=2,
)
def tensorflow() -> None:
    pass


_HOSTS = {"launcher": kfmpi.Launcher(replicas=1), "worker": kfmpi.Worker(replicas=2), "slots": 4}


@task(task_config=kfmpi.MPIJob(**_HOSTS))
def mpi() -> None:
    pass


@task(task_config=kfmpi.HorovodJob(**_HOSTS))
def horovod() -> None:
    pass


def save(folder: Path) -> None:
    from flyteidl.core.literals_pb2 import LiteralMap
    from flyteidl.plugins import mpi_pb2 as version_0
    from flyteidl.plugins.kubeflow import mpi_pb2 as version_1
    from flytekit.configuration import ImageConfig, SerializationSettings
    from flytekit.tools.translator import get_serializable
    from google.protobuf.json_format import MessageToJson, ParseDict

    settings = SerializationSettings(
        ImageConfig.auto(img_name="trainer:1"),
        "vision",
        "test",
        "v1",
        flytekit_virtualenv_root="/v",
    )
    for each in (elastic, pytorch, tensorflow, mpi, horovod):
        name, spec = each.name.rpartition(".")[2], get_serializable({}, settings, each)
        (folder / f"{name}.pb").write_bytes(spec.to_flyte_idl().SerializeToString())
        (folder / f"{name}.json").write_text(MessageToJson(spec.template.to_flyte_idl()))
    inputs = {"literals": {"steps": {"scalar": {"primitive": {"integer": 30}}}}}
    for name, message in {
        "template": spec.template.to_flyte_idl(),
        "bare-0": version_0.DistributedMPITrainingTask(num_workers=3, slots=2),
        "bare-1": ParseDict(spec.template.custom, version_1.DistributedMPITrainingTask()),
        "inputs": ParseDict(inputs, LiteralMap()),
    }.items():
        (folder / f"{name}.pb").write_bytes(message.SerializeToString())


if __name__ == "__main__":
    # A task is known by the name of its module.
    import flyte_tasks

    flyte_tasks.save(Path(sys.argv[1]))
