"""Other systems' manifests, and reading them."""

from paceline.api.documents import read_documents, to_yaml
from paceline.formats import read_bundle

_FIELDS = {"PyTorchJob": "pytorch", "TFJob": "tf", "XGBoostJob": "xgb"}


def replica(replicas=None, command=("python", "train.py"), container=None, pod=None, **fields):
    main = {"name": "trainer", **({"command": list(command)} if command else {})}
    template = {"spec": {"containers": [main | (container or {})], **(pod or {})}}
    return {"replicas": replicas, "template": template, **fields}


def kubeflow(kind, roles, version="v1", metadata=None, **spec):
    field = _FIELDS.get(kind, kind.removesuffix("Job").lower()) + "ReplicaSpecs"
    return {
        "apiVersion": f"kubeflow.org/{version}",
        "kind": kind,
        "metadata": {"name": "job", **(metadata or {})},
        "spec": {field: roles, **spec},
    }


def aimaster(policy, roles=None, metadata=None, run_policy=None, **block):
    """AIMaster's own TFJob."""
    roles = roles or {"Worker": replica(4)}
    spec = {"aimasterSpec": {"jobMonitorPolicy": policy, **block}, "runPolicy": run_policy}
    spec["successPolicy"] = None if "Chief" in roles else "AllWorkers"
    job = kubeflow("TFJob", roles, metadata=metadata, **spec)
    return job | {"apiVersion": "training.pai.ai/v1alpha1"}


def step(name="node", label="trainer", container=None, pod=None, after=None, **batch):
    """A replicated job of a Trainer runtime."""
    main = {"name": "node" if name == "launcher" else name, "image": "image"}
    template = {"spec": {"containers": [main | (container or {})], **(pod or {})}}
    labels = {"trainer.kubeflow.org/trainjob-ancestor-step": label} if label else {}
    return {
        "name": name,
        "dependsOn": [{"name": other, "status": status} for other, status in (after or {}).items()],
        "template": {"metadata": {"labels": labels}, "spec": {"template": template, **batch}},
    }


def runtime(policy, steps=None, name="own", **job_set):
    template = {"spec": {"replicatedJobs": steps or [step()], **job_set}}
    return {
        "apiVersion": "trainer.kubeflow.org/v1alpha1",
        "kind": "ClusterTrainingRuntime",
        "metadata": {"name": name},
        "spec": {"mlPolicy": policy, "template": template},
    }


def train_job(runtime="own", trainer=None, metadata=None, **spec):
    trainer = {"command": ["torchrun", "train.py"], **(trainer or {})}
    return {
        "apiVersion": "trainer.kubeflow.org/v1alpha1",
        "kind": "TrainJob",
        "metadata": {"name": "job", **(metadata or {})},
        "spec": {"runtimeRef": {"name": runtime}, "trainer": trainer, **spec},
    }


def read(*documents):
    return read_bundle(read_documents("job.yaml", "---\n".join(map(to_yaml, documents)).encode()))


def converted(*documents):
    """The only job's spec. What `convert` prints must give the same job again."""
    ((job, _),) = read(*documents).jobs
    assert read(job.dump()).jobs[0][0].dump() == job.dump()
    return job.spec


def warnings(*documents):
    """Each without its file and line."""
    return [each.split(": ", 1)[1] for each in read(*documents).warnings]


def sizes(role):
    return role.least, role.replicas, role.most
