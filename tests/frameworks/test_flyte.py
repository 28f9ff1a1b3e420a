"""Tasks as flytekit serialises them."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import ROOT, SCRIPTS

TASKS = ("elastic", "pytorch", "tensorflow", "mpi", "horovod")


@pytest.fixture(scope="module")
def environment():
    return Path(subprocess.check_output([ROOT / "tools/framework-env", "flyte"], text=True).strip())


@pytest.fixture(scope="module")
def saved(environment, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    script = shutil.copy(SCRIPTS / "flyte_tasks.py", folder)
    subprocess.run([environment / "bin/python", script, folder], cwd=folder, check=True)
    return folder


@pytest.fixture
def convert(user, environment, saved):
    """With the real flyteidl."""
    (packages,) = environment.glob("lib/python*/site-packages")

    def specs(names, *flags, code=0):
        files = [word for name in names for word in ("-f", saved / name)]
        done = user(
            "convert", *files, "-o", "json", *flags, env={"PYTHONPATH": str(packages)}, code=code
        )
        if code:
            return done.stderr
        assert all("is not filled" in line for line in done.stderr.splitlines()), done.stderr
        return [job["spec"] for job in json.loads(done.stdout)["items"]]

    return specs


def sizes(spec):
    return {name: (role["replicas"], role["processes"]) for name, role in spec["roles"].items()}


def main(spec, role):
    return spec["roles"][role]["template"]["spec"]["containers"][0]


@pytest.mark.local
def test_each_plugins_tasks_convert_from_binary_as_from_json(convert):
    specs = convert(f"{name}.pb" for name in TASKS)
    assert specs == convert(f"{name}.json" for name in TASKS)
    elastic, pytorch, tensorflow, mpi, horovod = specs
    assert [spec["framework"] for spec in specs] == ["pytorch", *TASKS[1:]]
    assert sizes(elastic) == {"worker": (2, 1)}

    assert sizes(pytorch) == {"master": (1, 1), "worker": (2, 1)}
    assert main(pytorch, "master")["resources"]["requests"] == {"cpu": "2"}
    assert main(pytorch, "worker")["resources"] == {"limits": {"nvidia.com/gpu": "1"}}
    assert main(pytorch, "worker")["command"][0] == "pyflyte-execute"
    assert main(pytorch, "worker")["volumeMounts"][0]["mountPath"] == "/dev/shm"
    assert pytorch["roles"]["worker"]["restartPolicy"] == "OnFailure"
    wanted = {"backoffLimit": 4, "cleanPodPolicy": "All", "activeDeadlineSeconds": 3600}
    assert wanted.items() <= pytorch["runPolicy"].items()

    counts = {name: count for name, (count, _) in sizes(tensorflow).items()}
    assert counts == {"chief": 1, "ps": 2, "worker": 3, "evaluator": 1}
    assert [main(tensorflow, role)["image"] for role in ("ps", "chief")] == [
        "servers:1",
        "trainer:1",
    ]
    assert {"name": "RATE", "value": "0.1"} in main(tensorflow, "worker")["env"]
    assert tensorflow["runPolicy"]["backoffLimit"] == 2

    for spec, program in [(mpi, "mpirun"), (horovod, "horovodrun")]:
        assert sizes(spec) == {"launcher": (1, 1), "worker": (2, 4)}
        assert main(spec, "launcher")["command"][0] == program
        assert "command" not in main(spec, "worker")


@pytest.mark.local
def test_a_binary_template_and_bare_messages_of_both_versions_convert(convert):
    flags = ["--task-type", "mpi", "--command", "env"]
    specs = convert(["template.pb", "bare-0.pb", "bare-1.pb"], *flags)
    assert [sizes(spec)["worker"] for spec in specs] == [(2, 4), (3, 2), (2, 4)]
    assert specs[0]["framework"] == "horovod"


@pytest.mark.local
def test_binary_that_is_no_whole_task_is_refused(convert, saved):
    (saved / "cut.pb").write_bytes((saved / "mpi.pb").read_bytes()[:-40])
    for name in ("cut.pb", "bare-1.pb"):
        problem = "not a complete Flyte TaskSpec or TaskTemplate; a bare message needs --task-type"
        assert f"{name}: {problem}" in convert([name], code=2)


@pytest.mark.once("local")
def test_an_elastic_task_trains_under_its_own_pyflyte_execute(user, saved):
    user.use("flyte")
    for name in ("flyte_tasks.py", "inputs.pb"):
        shutil.copy(saved / name, user.folder)
    values = {
        "input": user.folder / "inputs.pb",
        "outputPrefix": user.folder / "out",
        "rawOutputDataPrefix": user.folder / "raw",
        "checkpointOutputPrefix": user.folder / "checkpoints",
        "prevCheckpointPrefix": "",
    }
    flags = [word for name, text in values.items() for word in ("--placeholder", f"{name}={text}")]
    output = user.run(json.loads((saved / "elastic.json").read_text()), flags=flags).stdout
    learned = {
        rank: json.loads(each) for rank, each in re.findall(r"(\d) learned (\[.*\])", output)
    }
    assert learned == dict.fromkeys("01", pytest.approx([3, -1], abs=1e-3))
    assert [path.name for path in (user.folder / "out").iterdir()] == ["outputs.pb"]
