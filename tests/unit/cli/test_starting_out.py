"""What `init` writes, and `schema` under a real validator."""

import json
import re

import jsonschema
import pytest
import yaml
from click.testing import CliRunner
from manual import BLOCKS

from harness import ROOT, manifest, scale_request
from paceline.api.documents import read_documents
from paceline.cli.commands.init import init, schema
from paceline.errors import InputError
from paceline.formats import read_bundle


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def validator():
    printed = json.loads(CliRunner().invoke(schema).output)
    jsonschema.Draft7Validator.check_schema(printed)
    return jsonschema.Draft7Validator(printed)


def start(*arguments):
    return CliRunner().invoke(init, arguments, catch_exceptions=False).output


def job_in(text):
    [(job, _)] = read_bundle(read_documents("job.yaml", text.encode())).jobs
    return job


def test_a_scripts_arguments_come_back_as_they_were_typed(folder):
    words = ["--lr=1e-3", "1e-3", "010", "no", "-f", "a, b", "#", "", "é😀\x85\u2028\n", "{x}", "-"]
    (folder / "2 My_Train.py").touch()
    assert "paceline run -f job.yaml" in start("2 My_Train.py", *words)
    job = job_in(text := (folder / "job.yaml").read_text())
    assert job.name == "my-train"
    assert job.spec.roles["worker"].command[1:] == ["2 My_Train.py", *words]
    assert yaml.safe_load(text)["spec"]["roles"]["worker"]["command"][2:] == words


def test_a_job_is_named_after_its_script_and_not_its_interpreter():
    assert job_in(start("-f", "-", "python", "-u", "src/train.py")).name == "train"


def test_what_the_starter_suggests_is_valid_too(validator):
    text = re.sub(r"(?m)^( +)# ", r"\1", start("-f", "-", "--name", "on"))
    job = job_in(text)
    assert (job.name, job.spec.monitor.hang_timeout_seconds) == ("on", 600)
    assert job.spec.roles["worker"].most == 4
    validator.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["-f", "mine"], "mine exists already"),
        (["-f", "link"], "link exists already"),
        (["-f", "no/job.yaml"], "cannot write no/job.yaml"),
        (["--name", "My Job"], '^metadata.name: "My Job" is not allowed'),
        (["trian.py"], "there is no script trian.py"),
    ],
)
def test_a_refusal_touches_no_file(folder, arguments, said):
    (folder / "mine").write_text("mine")
    (folder / "link").symlink_to("nowhere")
    with pytest.raises(InputError, match=said):
        start(*arguments)
    assert sorted(path.name for path in folder.iterdir()) == ["link", "mine"]
    assert (folder / "mine").read_text() == "mine"


def test_the_schema_takes_every_example_and_what_it_converts_to(validator):
    texts = [path.read_text() for path in (ROOT / "examples").rglob("*.yaml")]
    texts += [block.text for block in BLOCKS if block.language == "yaml"]
    kinds = set()
    for text in (text for text in texts if re.search(r"(?m)^kind: ", text)):
        documents = read_documents("example", text.encode())
        native = [d.value for d in documents if d.value["apiVersion"] == "paceline.dev/v1"]
        for value in native + [job.dump() for job, _ in read_bundle(documents).jobs]:
            validator.validate(value)
            kinds.add(value["kind"])
    assert kinds >= {"PacelineJob", "ScaleRequest", "Queue"}


def test_the_schema_takes_empty_fields_and_what_get_prints(validator):
    job = manifest(env=None, restartPolicy=None, resources={"cpu": 0.5, "memory": "1Gi"})
    job["metadata"]["uid"], job["status"] = "1", {"phase": "Running"}
    job["spec"]["roles"]["worker"]["template"] = {"spec": {"tolerations": []}}
    validator.validate(job)
    assert job_in(json.dumps(job))


@pytest.mark.parametrize(
    ("wrong", "where"),
    [
        (manifest(replica=2), "spec.roles.worker"),
        (manifest(replicas="2"), "spec.roles.worker.replicas"),
        (manifest(replicas=0), "spec.roles.worker.replicas"),
        (manifest(command="python train.py"), "spec.roles.worker.command"),
        (manifest(env={"LR": 0.1}), "spec.roles.worker.env.LR"),
        (manifest(env={"A B": "1"}), "spec.roles.worker.env"),
        (manifest(resources={"memory": "4GB"}), "spec.roles.worker.resources.memory"),
        (manifest(restartPolicy="never"), "spec.roles.worker.restartPolicy"),
        (manifest(template={"spec": {"containers": {}}}), "worker.template.spec.containers"),
        (manifest(framework="torch"), "spec.framework"),
        (manifest(spec={"roles": {}}), "spec.roles"),
        (manifest(spec={"roles": {"Worker": {}}}), "spec.roles"),
        (manifest(spec={"monitor": {"hangTimeout": 5}}), "spec.monitor"),
        (manifest("My_Job"), "metadata.name"),
        (manifest() | {"metadata": {}}, "metadata"),
        (manifest() | {"kind": "PacelineJobs"}, "kind"),
        (scale_request("grow", add=-1), "spec.add"),
        (manifest() | {"kind": "Queue", "spec": {"quota": {"cpu": -1}}}, "spec.quota.cpu"),
    ],
)
def test_the_schema_points_at_what_validate_refuses(validator, wrong, where):
    [error] = validator.iter_errors(wrong)
    assert error.json_path.endswith(where)
    with pytest.raises(InputError):
        read_bundle(read_documents("job.json", json.dumps(wrong).encode()))
