"""The manual, held to the code. tests/package/test_manual.py runs what a new user types."""

import ast
import importlib
import json
import re
import subprocess

import click
import pytest
import yaml
from manual import BLOCK, BLOCKS, PAGES, ROOT, commands, prose
from pydantic import TypeAdapter

from harness import manifest
from paceline.api.documents import read_documents
from paceline.api.manifest import Job
from paceline.api.scaling import RequestSpec, RequestStatus
from paceline.api.status import Status
from paceline.cli.main import _paceline
from paceline.formats import read_bundle
from paceline.simulation.workload import read_workload

SHOWN_ONLY = ("text", "promql", "mermaid")
INTERNAL = (
    "Group",
    "Ending",
    "Attempt",
    "RankAttempt",
    "InPlace",
    "InternalStatus",
    "HelperStatus",
    "FailureCounts",
    "StackRequest",
    "Notice",
    "Rejections",
    "SpareFailures",
)


def blocks(*languages):
    found = [block for block in BLOCKS if block.language in languages]
    assert found
    return pytest.mark.parametrize("block", found, ids=str)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_pages_that_the_code_names_exist():
    files = [file for top in ("src", "bench", "chaos") for file in (ROOT / top).rglob("*.py")]
    named = {path for file in files for path in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named
    assert {path for path in named if not (ROOT / path).exists()} == set()


def test_the_readme_leads_to_every_page():
    indexes = [page for page in PAGES if page.name == "README.md"]
    links = [(page, link) for page in indexes for link in re.findall(r"\]\((.*?)\)", prose(page))]
    assert set(PAGES[1:]) - {(page.parent / link).resolve() for page, link in links} == set()


@pytest.mark.parametrize("model", [Job, Status])
def test_every_field_is_described(model):
    schema = TypeAdapter(model).json_schema()
    parts = [schema, *(part for name, part in schema["$defs"].items() if name not in INTERNAL)]
    fields = {field for part in parts for field in part.get("properties", ())}
    spec, status = prose(ROOT / "docs/reference/manifest.md").split("\n## Status\n")
    assert fields - set(re.findall(r"`(\w+)`", spec if model is Job else status)) == set()


def test_scale_requests_are_described_and_their_examples_are_valid():
    page = ROOT / "docs/guides/resizing.md"
    schemas = [TypeAdapter(model).json_schema() for model in (RequestSpec, RequestStatus)]
    fields = {field for schema in schemas for field in schema["properties"]}
    assert fields - set(re.findall(r"`(\w+)`", prose(page))) == set()
    examples = [text for language, text in BLOCK.findall(page.read_text()) if language == "yaml"]
    assert examples
    for text in examples:
        assert read_bundle(read_documents(page.name, text.encode())).requests


def parse(words, *, whole=True):
    """By the real parser, up to where the command would begin its work."""
    command, context = _paceline, None
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        context = click.Context(command, parent=context)
        name, command, words = command.resolve_command(context, words)
    if context is None:
        assert words in ([], ["--help"], ["-h"], ["--version"])
    elif "--help" not in words:
        try:
            command.make_context(name, list(words), parent=context).close()
        except click.UsageError as error:
            # A sentence may leave out what is required, and write NAME for a value.
            if whole or isinstance(error, click.NoSuchOption):
                raise


@pytest.mark.parametrize(
    "line", ["paceline sacle x", "paceline get -z", "a | paceline scale x --replicas many"]
)
def test_a_wrong_command_would_be_caught(line):
    with pytest.raises(click.UsageError):
        parse(commands(line)[-1][1:])


@blocks("sh", "console")
def test_commands_parse(block, monkeypatch):
    monkeypatch.delenv("PACELINE_CONTEXT", raising=False)
    subprocess.run(["bash", "-n"], input="\n".join(block.lines()), text=True, check=True)
    targets = re.findall(r"^([\w-]+):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for program, *words in (each for line in block.lines() for each in commands(line)):
        if program.rpartition("/")[2] == "paceline":
            parse(words)
        if program == "make":
            assert {word for word in words if "=" not in word} <= set(targets)
        for word in words:
            if re.match(r"(examples|charts|tools|tests)/[\w./-]+$", word):
                assert (ROOT / word).exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_in_sentences_exist_with_their_flags(page):
    for span in re.findall(r"`paceline\s([^`]+)`", prose(page)):
        if not span.split()[0].isupper():
            parse(commands(span.replace("\\|", "|"))[0], whole=False)


@blocks("yaml")
def test_manifests_are_valid(block):
    text, first = block.text, next(yaml.safe_load_all(block.text))
    if "nodes" in first:
        assert read_workload(str(block), text.encode()).jobs
        return
    if "kind" in first or "taskTypeVersion" in first:
        documents = read_documents(str(block), text.encode())
        placeholders = dict.fromkeys(re.findall(r"{{\.([\w.]+)}}", text), "1")
        assert read_bundle(documents, placeholders=placeholders).documents
        return
    # Some fields of a job's spec, or of a role. A line each, where it lists alternatives.
    is_a_list = len(set(re.findall(r"(?m)^(\w+):", text))) < len(re.findall(r"(?m)^\w+:", text))
    for part in map(yaml.safe_load, text.splitlines()) if is_a_list else [first]:
        is_of_spec = (
            part.keys() <= Job.model_validate(manifest()).spec.model_dump(by_alias=True).keys()
        )
        job = manifest(spec=part) if is_of_spec else manifest(**part)
        assert read_bundle(read_documents(str(block), json.dumps(job).encode())).jobs


@blocks("json")
def test_json_parses(block):
    assert json.loads(block.text)


@blocks("python")
def test_python_compiles_and_imports_what_exists(block):
    compile(block.text, str(block), "exec")
    for node in ast.walk(ast.parse(block.text)):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "paceline":
            try:
                module = importlib.import_module(node.module)
            except ModuleNotFoundError as error:
                assert not error.name.startswith("paceline")  # a framework that is not here
                continue
            for each in node.names:
                if not hasattr(module, each.name):
                    importlib.import_module(f"{node.module}.{each.name}")


def test_no_block_escapes_these_tests():
    known = ("sh", "console", "yaml", "json", "python", *SHOWN_ONLY)
    assert [str(block) for block in BLOCKS if block.language not in known] == []
