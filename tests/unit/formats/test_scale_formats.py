"""Scale requests as users write them, and whose definitions of them a cluster has."""

import asyncio

import pytest
from click.testing import CliRunner

from harness import manifest, scale_request, scaler
from paceline.api.documents import read_documents, to_yaml
from paceline.cli.commands.apply import convert, validate
from paceline.errors import InputError
from paceline.formats import read_bundle
from paceline.installation import inventory
from paceline.installation.crds import definitions
from paceline.installation.manifests.objects import objects
from paceline.kube.api import ApiError
from paceline.kube.resources import served_requests


def text_of(*documents):
    return "---\n".join(map(to_yaml, documents))


def read(*documents):
    return read_bundle(read_documents("f.yaml", text_of(*documents).encode()))


@pytest.mark.parametrize(
    ("theirs", "ours", "warning"),
    [
        ({"toAdd": {"count": 2}}, {"add": 2}, None),
        ({"toDelete": {"count": 2, "podNames": []}, "script": " "}, {"remove": 2}, None),
        (
            {"toDelete": {"count": 2, "podNames": ["a"]}},
            {"removeNames": ["a"]},
            "podNames is given",
        ),
        ({"toDelete": {"count": 1, "podname": ["a"]}}, {"remove": 1}, "did you mean podNames?"),
        (
            {"toAdd": {"count": 1}, "script": "s.sh --add\n", "timeout": 5, "backoffLimit": 3},
            {"add": 1, "script": "sh s.sh --add", "timeoutSeconds": 5, "backoffLimit": 3},
            None,
        ),
        (
            {"toAdd": {"count": 1}, "env": [{"name": "A", "value": "$b"}, {"name": "C", "x": 1}]},
            {"add": 1, "env": {"A": "$b", "C": ""}},
            "spec.env[1].x: unknown field",
        ),
    ],
)
def test_et_operators_kinds_are_spellings_of_ours(theirs, ours, warning):
    bundle = read(scaler("r", **theirs))
    assert bundle.requests[0][0] == read(scale_request("r", **ours)).requests[0][0]
    assert [warning in each for each in bundle.warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("documents", "said"),
    [
        ([scaler("r", toAdd={"count": 0})], "f.yaml:9: spec.toAdd.count: must be at least 1"),
        ([scaler("r", toAdd={"count": "2"})], "remove the quotes"),
        ([scaler("r", toDelete={})], "spec.toDelete: give a count of at least 1, or podNames"),
        ([scaler("r", toDelete={"podNames": "a"})], 'must be a list, not "a"; write ["a"]'),
        ([scaler("r", None, toAdd={"count": 1})], "spec.selector.name: this field is required"),
        ([scaler("R", toAdd={"count": 1})], 'f.yaml:4: metadata.name: "R" is not allowed'),
        ([scaler("r", toAdd={"count": 1}) | {"kind": "Scaleout."}], "did you mean ScaleOut?"),
        ([scale_request("r")], "spec: asks for no change; give one of add, remove"),
        ([scale_request("r", add=1, remove=1)], "spec.remove: cannot be combined with add"),
        ([scale_request("r", add=1, timeout=1)], "did you mean timeoutSeconds?"),
        ([scale_request("r", add=1), scaler("r", toAdd={"count": 1})], "also the name of the"),
    ],
)
def test_a_mistake_is_named_in_the_users_own_spelling(documents, said):
    with pytest.raises(InputError) as raised:
        read(*documents)
    assert said in str(raised.value)


def test_what_convert_prints_reads_as_the_original_does():
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "s"},
        "data": {"a": "Yg=="},
    }
    documents = [scaler("r", toAdd={"count": 1}, script="s.sh"), manifest(), secret]
    original = read(*documents)
    for output in ("yaml", "json"):
        printed = CliRunner().invoke(convert, ["-f-", "-o", output], text_of(*documents)).stdout
        assert "ScaleOut" not in printed
        again = read_bundle(read_documents("printed", printed.encode()))
        assert (again.jobs[0][0], again.data) == (original.jobs[0][0], original.data)
        assert again.requests[0][0] == original.requests[0][0]


@pytest.mark.parametrize("jobs", [[], [manifest()]])
def test_validate_only_warns_of_a_job_that_is_not_in_the_file(jobs):
    done = CliRunner().invoke(validate, ["-f-"], text_of(scale_request("r", add=1), *jobs))
    assert (done.exit_code, done.stdout.splitlines()[-1]) == (0, "scalerequest/r is valid")
    assert ("its job job is not in the file" in done.stderr) == (not jobs)


class Definitions:
    """What an API server tells of the definitions that it has."""

    def __init__(self, definitions):
        self._definitions = {each["metadata"]["name"]: each for each in definitions}

    async def get(self, resource, namespace, name):
        if name not in self._definitions:
            raise ApiError(404, "NotFound", name)
        return self._definitions[name]

    async def find(self, resource, namespace, name):
        return self._definitions.get(name)

    async def discover(self, group_version):
        specs = [each["spec"] for each in self._definitions.values()]
        names = [spec["names"] for spec in specs if group_version.startswith(spec["group"])]
        return [each | {"name": each["plural"]} for each in names]


def theirs(plural):
    spec = {"group": "kai.alibabacloud.com", "names": {"plural": plural}}
    return {"metadata": {"name": f"{plural}.kai.alibabacloud.com"}, "spec": spec}


@pytest.mark.parametrize(
    ("others", "served"),
    [
        ([], ["ScaleRequest"]),
        (definitions.of_et_operator(), ["ScaleRequest", "ScaleOut", "ScaleIn"]),
        ([theirs("scaleouts"), theirs("scaleins")], ["ScaleRequest"]),
        # Applied over ours, their definitions would keep our marks.
        ([*definitions.of_et_operator(), theirs("trainingjobs")], ["ScaleRequest"]),
    ],
)
def test_et_operators_kinds_are_ours_only_while_none_of_its_definitions_is_anothers(others, served):
    ours = objects("ops", {"image": "i", "etOperatorKinds": False})
    api = Definitions([each for each in ours if "group" in each.get("spec", {})] + others)
    assert [kind.kind for kind in asyncio.run(served_requests(api))] == served
    unmarked = [each for each in others if "labels" not in each["metadata"]]
    assert asyncio.run(inventory.foreign_definitions(api)) == unmarked
