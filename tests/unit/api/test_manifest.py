from decimal import Decimal

import pytest

from paceline.api.documents import read_documents
from paceline.api.quantities import parse_quantity
from paceline.errors import InputError
from paceline.formats import read_bundle
from paceline.frameworks import apply_defaults

GOOD = """\
apiVersion: paceline.dev/v1
kind: PacelineJob
metadata:
  name: digits
spec:
  framework: pytorch
  roles:
    worker:
      replicas: 2
      command: [python, train.py]
"""


def read(text):
    return read_bundle(read_documents("job.yaml", text.encode()))


def job(text):
    return read(text).jobs[0][0]


def test_defaults():
    spec = job(GOOD + "      env:\n  runPolicy:\n").dump()["spec"]
    assert spec["runPolicy"] == {
        "gracePeriodSeconds": 30,
        "cleanPodPolicy": "Running",
        "suspend": False,
    }
    role = spec["roles"]["worker"]
    assert (role["minReplicas"], role["maxReplicas"], role["restartPolicy"]) == (2, 2, "OnFailure")
    assert spec["warmStart"]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (
            "replicas: 2",
            "Replicas: 2",
            "9: spec.roles.worker.Replicas: unknown field; did you mean replicas?",
        ),
        ("replicas: 2", "min_replicas: 1", "did you mean minReplicas?"),
        ("replicas: 2", "backoffLimit: 1", "it belongs under spec.runPolicy"),
        ("replicas: 2", "replicas: '2'", 'must be a whole number, not "2"; remove the quotes'),
        ("replicas: 2", "replicas: yes", "must be a whole number, not true"),
        ("replicas: 2", "replicas: 0", "9: spec.roles.worker.replicas: must be at least 1, not 0"),
        ("replicas: 2", "minReplicas: 3", "9: spec.roles.worker.minReplicas: replicas is 1"),
        ("replicas: 2", "restartPolicy: onfailure", "did you mean OnFailure?"),
        ("replicas: 2", "env: {LR: 1e-4}", "env.LR: must be text, not 0.0001; put it in quotes"),
        ("replicas: 2", "env: [{name: A, value: b}]", "write NAME: VALUE lines"),
        ("replicas: 2", "resources: {memory: 4GB}", "resources.memory: '4GB' is not a quantity"),
        (
            "replicas: 2",
            "resources: {gpu: 1}",
            "resources.gpu: unknown resource; did you mean nvidia.com/gpu?",
        ),
        ("replicas: 2", "resources: {nvidia.com/gpu: 0.5}", "must be a whole number"),
        (
            "replicas: 2",
            "template:\n        spec: {containers: [{args: [1]}]}",
            "10: spec.roles.worker.template.spec.containers[0].args[0]: must be text",
        ),
        ("replicas: 2", "mainContainer: x", "the template has no such container"),
        ("[python, train.py]", "python train.py", 'write ["python", "train.py"]'),
        ("[python, train.py]", "[]", "command: must not be empty"),
        (
            "[python, train.py]",
            "[torchrun, --nope, x.py]",
            "10: spec.roles.worker.command: torchrun: unknown flag --nope",
        ),
        (
            "[python, train.py]",
            "[torchrun, --nproc-per-node=2, x.py]\n      processes: 4",
            "11: spec.roles.worker.processes: is 4",
        ),
        ("name: digits", "name: 1job", '4: metadata.name: "1job" is not allowed: use at most 63'),
        ("name: digits", "name: a.b", "lower-case letters, digits and hyphens"),
        ("name: digits", "name: " + "j" * 64, "at most 63"),
        ("name: digits", "labels: {}", "3: metadata.name: this field is required"),
        ("worker:", "chief:", "8: spec.roles.chief: a pytorch job has only master, worker"),
        ("pytorch", "caffe", "6: spec.framework: 'caffe' is not supported"),
        ("PacelineJob", "Deployment", "2: kind: Deployment (paceline.dev/v1) is not supported"),
        ("dev/v1", "dev/v2", "1: apiVersion: a PacelineJob has paceline.dev/v1"),
        ("apiVersion", "apiversion", "did you mean apiVersion?"),
        (GOOD, "just text", "1: not a manifest"),
        (GOOD, f"{GOOD}---\n{GOOD}", "15: metadata.name: also the name of the job at job.yaml:1"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_is_named_with_its_line_its_field_and_the_fix(old, new, said):
    with pytest.raises(InputError) as error:
        read(GOOD.replace(old, new))
    (line,) = str(error.value).splitlines()
    assert line.startswith("job.yaml:")
    assert said in line


def test_all_mistakes_are_reported_at_once():
    with pytest.raises(InputError) as error:
        read(GOOD.replace("replicas", "replica").replace("digits", "Digits") + "---\nkind: 1")
    assert [line.split(":")[1] for line in str(error.value).splitlines()] == ["4", "9", "12"]


def test_a_secrets_value_is_not_repeated_in_an_error():
    with pytest.raises(InputError, match="not base64") as error:
        read("{apiVersion: v1, kind: Secret, metadata: {name: s}, data: {key: hunter2!}}")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("stated", "flag", "budget"), [(None, 9, 9), (5, 9, 5), (5, 1, 1), (-1, 4, 4)]
)
def test_the_smallest_stated_retry_limit_wins(stated, flag, budget):
    text = GOOD.replace("python,", f"torchrun, --max-restarts={flag},")
    settled = job(text + ("" if stated is None else f"  runPolicy: {{backoffLimit: {stated}}}"))
    assert settled.spec.run_policy.backoff_limit == budget
    assert apply_defaults(type(settled).model_validate(settled.dump()))[0].dump() == settled.dump()


@pytest.mark.parametrize(
    ("words", "budget"),
    [
        ("accelerate, launch, --multi_gpu, --max_restarts, '7',", 7),
        ("python, -m, accelerate.commands.launch, --max-restarts=7,", 7),
        ("accelerate, launch, --multi_gpu, a.py, --max_restarts=7,", None),
        ("accelerate, launch, -m, package, --max_restarts=7,", None),
    ],
)
def test_accelerates_retry_limit_counts_but_not_its_scripts(words, budget):
    assert job(GOOD.replace("python,", words)).spec.run_policy.backoff_limit == budget


@pytest.mark.parametrize(
    ("words", "most"),
    [
        ("mpirun,", 2),
        ("env, PYTHONPATH=., uv, run, accelerate, launch,", 2),
        ("accelerate, launch, --tpu,", 2),
        ("sh, -c, 'deepspeed --autotuning run a.py',", 2),
        ("accelerate, launch,", 4),
        ("deepspeed, a.py, --tpu,", 4),
        ("sh, -c, 'pip install deepspeed && deepspeed a.py',", 4),
    ],
)
def test_only_a_launcher_that_we_cannot_take_over_turns_resizing_off(words, most):
    bundle = read(GOOD.replace("python,", words) + "      maxReplicas: 4")
    assert ["resizing is off" in warning for warning in bundle.warnings] == [True] * (most == 2)
    assert bundle.jobs[0][0].spec.roles["worker"].most == most


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("100n", "1e-7"),
        ("500m", ".5"),
        ("1.5Ki", "1536"),
        ("1e3", "1000"),
        ("2E", "2e18"),
        (0.25, ".25"),
    ],
)
def test_quantities(text, amount):
    assert parse_quantity(text) == Decimal(amount)


@pytest.mark.parametrize("text", ["NaN", "1K", "1_0", "-1", "", "1 Gi", True, "1e999"])
def test_not_quantities(text):
    with pytest.raises(ValueError, match="not a quantity"):
        parse_quantity(text)
