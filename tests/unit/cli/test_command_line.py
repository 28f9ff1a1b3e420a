"""Help and its examples, `--set`, selectors, and the public names."""

import ast
import inspect
import json
import re
import shlex
import subprocess
import sys
from types import SimpleNamespace

import click
import pytest

import paceline
from harness import ROOT, manifest
from paceline.api.documents import read_documents
from paceline.cli.main import _paceline
from paceline.cli.output.terminal import plain
from paceline.client.following import Output
from paceline.client.logs import Record
from paceline.client.manifests.overrides import Override, overridden
from paceline.client.selectors import parse_selector
from paceline.errors import InputError
from paceline.formats import read_bundle


def commands(command=_paceline, path=()):
    yield pytest.param(path, command, id=" ".join(path) or "paceline")
    for name in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from commands(command.get_command(None, name), (*path, name))


def parse(words):
    """Returns the path of the command that they call."""
    command, context, path = _paceline, None, ()
    while isinstance(command, click.Group):
        context = click.Context(command, context)
        name, command, words = command.resolve_command(context, words)
        path += (name,)
    # Files that an example names are not here, and their absence is no fault of its form.
    try:
        command.make_context(path[-1], words, context)
    except click.BadParameter as error:
        if not isinstance(error.param.type, click.Path | click.File):
            raise
    return path


@pytest.mark.parametrize(("path", "command"), list(commands()))
def test_help_has_examples_that_parse(path, command):
    examples = re.findall(r"^ *paceline (.*?)(?: +[>|#].*)?$", command.help, re.MULTILINE)
    called = [parse(shlex.split(example)) for example in examples]
    assert path in [each[: len(path)] for each in called]


def test_the_list_of_commands_cuts_no_sentence_short():
    assert "..." not in _paceline.get_help(click.Context(_paceline)).partition("Commands:")[2]


def test_a_command_of_another_tool_gets_a_hint():
    for typed, meant in [("cancel", "delete"), ("lgos", "logs"), ("help", "--help")]:
        with pytest.raises(click.UsageError, match=f"Did you mean '{meant}'"):
            parse([typed])


def changed(text, *words):
    documents = read_documents("job.yaml", text.encode())
    return overridden(documents, [Override.parse(word) for word in words])


@pytest.mark.parametrize(
    ("word", "field", "value"),
    [
        ("replicas=4", "replicas", 4),
        ("env.LR=1e-4", "env", {"A": "1", "LR": "1e-4"}),
        ("env.A=[no]=x", "env", {"A": "[no]=x"}),
        ("env.A=", "env", {"A": ""}),
        ("env.A=null", "env", {}),
        ('env.A="null"', "env", {"A": "null"}),
        ("env={M: 010, B: no}", "env", {"M": "010", "B": "no"}),
        ("command=[train, --lr, 0.10]", "command", ["train", "--lr", "0.10"]),
        ("command[1]=5", "command", ["a", "5"]),
        ("command[2]=c", "command", ["a", "b", "c"]),
        ("resources.nvidia.com/gpu=2", "resources", {"nvidia.com/gpu": 2}),
        (r"resources.nvidia\.com/gpu=2", "resources", {"nvidia.com/gpu": 2}),
        ("image=repo/a:1.10", "image", "repo/a:1.10"),
    ],
)
def test_set_gives_each_field_its_own_type(word, field, value):
    text = json.dumps(manifest(command=["a", "b"], env={"A": "1"}))
    ((job, _),) = read_bundle(changed(text, f"spec.roles.worker.{word}")).jobs
    assert job.dump()["spec"]["roles"]["worker"][field] == value


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("spec.roles.worker.replica=2", "^--set: .*replica: unknown field; did you mean replicas"),
        ("spec.roles.worker.replicas=two", "^--set: .*must be a whole number"),
        ("spce.priority=1", "^--set: spce: unknown field; did you mean spec"),
        ("spec.roles.worker.command[5]=x", "has 2 items"),
        ("spec.roles.worker.command=[a, b", "^--set:.*not valid YAML"),
        ("metadata.name.first=x", "metadata.name is not a mapping"),
        ("spec..priority=1", "is not a path"),
        ("=1", "is not a path"),
        pytest.param("a." * 1000 + "a=1", "^--set: the path is nested deeper", id="deep"),
        ("spec.priority", "write PATH=VALUE"),
    ],
)
def test_a_wrong_set_is_blamed_on_the_flag(word, said):
    with pytest.raises(InputError, match=said):
        read_bundle(changed(json.dumps(manifest()), word))


def test_set_changes_one_use_of_an_alias_and_only_jobs():
    text = """
kind: PyTorchJob
spec:
  Master: &both {containers: [{name: main, env: [{name: A, valueFrom: {}}]}]}
  Worker: *both
---
kind: Secret
"""
    words = ["spec.worker.containers.main.env.A=1", "spec.Worker.containers[0].env.B=2"]
    job, secret = (each.value for each in changed(text, *words))
    assert {role: each["containers"][0]["env"] for role, each in job["spec"].items()} == {
        "Master": [{"name": "A", "valueFrom": {}}],
        "Worker": [{"name": "A", "value": "1"}, {"name": "B", "value": "2"}],
    }
    assert secret == {"kind": "Secret"}


def test_selectors():
    job = {"metadata": {"labels": {"a": "1", "x.io/b": ""}}}
    for text in ["", "a", "a=1,", "a == 1, !c", "x.io/b=", "c!=1", "a in (2, 1),c notin (1)"]:
        assert parse_selector(text)(job), text
    for text in ["!a", "c", "c=", "a!=1", "a,c", "a notin (1,2)", "c in (1)"]:
        assert not parse_selector(text)(job), text
    for text in [",", " ", "a b", "a in (1", "=1"]:
        with pytest.raises(InputError):
            parse_selector(text)


def test_plain_text_keeps_its_letters_and_loses_whole_sequences():
    assert plain("\x1b[1;31mé 猫\x1b[0m\r\n\x1b]8;;link\x1b\\b\x1bc\udc80") == "é 猫 b c "


def test_a_dead_ranks_bar_comes_before_the_next_rounds_lines():
    pieces = [(1, False, b"\r10%"), (1, False, b"\r20%"), (2, False, b"do"), (2, True, b"ne")]
    records = [Record(0, round_, "w", "w-0", "0", "out", *rest) for round_, *rest in pieces]
    client = SimpleNamespace(log_reader=lambda job: lambda last: iter(records))
    lines = Output(client, {}, follow=False, role=None, rank=None, round_=None).lines()
    assert [(line.round, line.text) for line in lines] == [(1, "20%"), (2, "done")]


@pytest.mark.parametrize(
    ("given", "arguments", "said"),
    [
        ([], {}, "the list of manifests is empty"),
        (manifest(), {"overrides": {"spec..roles": 1}}, "overrides: 'spec..roles' is not a path"),
        (manifest(), {"overrides": {"spec.roles.worker.replicas": -1}}, "overrides: spec.roles"),
        (manifest(), {"workdir": "/no/where"}, "workdir /no/where: there is no such directory"),
        (
            manifest(),
            {"mounts": {"data": "."}},
            "mounts: data=.: write it like {'/data': './data'}",
        ),
        (manifest(), {"mounts": {"/data": "/no/where"}}, "mounts: /data=/no/where: "),
        (manifest() | {"metadata": {"name": "a", "namespace": "b"}}, {}, "the client's namespace"),
    ],
)
def test_the_client_names_its_arguments_and_no_flag(given, arguments, said, tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_HOME", str(tmp_path))
    with pytest.raises(InputError) as refusal:
        paceline.Client(context="", namespace="mine").submit(given, **arguments)
    assert said in str(refusal.value)
    assert not re.search(r"(^| )--?[a-z]", str(refusal.value))


def test_the_public_names_are_typed_and_described():
    stub = ast.parse((ROOT / "src/paceline/__init__.pyi").read_text())
    typed = [each.names[0].asname for each in stub.body if isinstance(each, ast.ImportFrom)]
    assert sorted(typed) == paceline.__all__
    names = set(typed)
    for public in (getattr(paceline, name) for name in typed if name != "JobBuilder"):
        names |= {*vars(public), *getattr(public, "__dataclass_fields__", ())}
    for name, method in inspect.getmembers(paceline.Client, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            names |= {*inspect.signature(method).parameters} - {"self"}
    page, _ = (ROOT / "docs/reference/python.md").read_text().split("\n## The job builder\n")
    described = set(re.findall(r"\w+", page))
    assert {name for name in names if not name.startswith("_")} - described == set()


def test_local_commands_and_the_client_import_nothing_slow():
    modules = ", ".join(f"paceline.cli.commands.{name}" for name in ("run", "get", "top", "why"))
    code = f"import sys, paceline.cli.main, {modules}; paceline.Client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"asyncio", "psutil", "pydantic", "yaml"} & set(loaded) == set()
