"""Whatever a file holds, it is refused with its place, or gives a job that can be worked with."""

import contextlib
import json
import re
from decimal import Decimal

import pytest
from foreign_jobs import kubeflow, replica
from fuzz.manifests import extended, files, texts
from fuzz.mutation import TEXTS, anything, places, spoil, spoil_text
from fuzz.trials import fuzz, unstalled

from harness import manifest
from paceline.api.documents import read_documents, to_yaml
from paceline.api.manifest import Job
from paceline.api.model import load
from paceline.api.quantities import format_quantity, parse_quantity
from paceline.client.manifests.overrides import Override, overridden
from paceline.client.manifests.submit import Manifests
from paceline.client.targets import target_of
from paceline.errors import InputError, spell
from paceline.formats import read_bundle
from paceline.formats.bundle import missing_references
from paceline.formats.integrations import reader
from paceline.formats.integrations.kinds import JOB_KINDS, kind_of
from paceline.frameworks.contract import RuntimeTraits
from paceline.lifecycle.preview import first_round

YAML = [
    *(each.encode(errors="surrogatepass") for each in TEXTS),
    *(b"&a ", b"*a", b"<<: *a", b"<<: ", b"? ", b": ", b"- ", b"\n  ", b"\n---\n", b"\n...\n"),
    *(b"!!binary ", b"!!int ", b"!!map ", b"!!python/object:os.x ", b"! ", b"%YAML 9.9\n", b"#"),
    *(b"|", b">-", b"|9\n", b"\t", b"\r", b"\xff", b"\xff\xfe", b"\xc2\x85", b".inf", b"~", b"0o8"),
    *(b"0x" + b"f" * 5000, b"0" * 5000, b"1_0", b"1e400", b'"\\U99999999"', b'"\\ud800"', b'"\\0"'),
]


def work_with(bundle):
    """As `validate`, `convert` and `apply --dry-run` do."""
    missing_references(bundle)
    for context in ("cluster", ""):
        with contextlib.suppress(InputError):
            Manifests(bundle, {"cwd": "/"}, target_of(context, None), len)
    for native, *_ in (*bundle.jobs, *bundle.requests, *bundle.sharing):
        stored = json.dumps(native.dump(), allow_nan=False, ensure_ascii=False).encode()
        assert type(native).model_validate(json.loads(stored)).dump() == native.dump()
    for job, _ in bundle.jobs:
        (again,) = read_documents("converted", to_yaml(job.dump()).encode())
        assert Job.model_validate(again.value).dump() == job.dump()
        if sum(role.replicas for role in job.spec.roles.values()) < 100:
            next(first_round(job, "127.0.0.1", {}, RuntimeTraits(loopback="lo")))


def is_accepted(data, overrides=()):
    try:
        changes = [Override.parse(word) for word in overrides]
        bundle = read_bundle(overridden(read_documents("job.yaml", data), changes))
    except InputError as error:
        assert re.match(r"job\.yaml:\d+: |--set", str(error))
        return False
    work_with(bundle)
    return True


def as_json(documents):
    return "\n".join(json.dumps(each, indent=1) for each in documents).encode()


def changed(rng, documents):
    for _ in range(added := rng.randrange(3)):
        documents = extended(rng, documents)
    return documents if added and rng.random() < 0.7 else spoil(rng, documents)


def test_the_files_that_are_spoiled_are_valid():
    for documents in files():
        work_with(read_bundle(read_documents("job.yaml", as_json(documents))))


def test_fields():
    fuzz(500, lambda rng: is_accepted(as_json(changed(rng, rng.choice(files())))))


def test_bytes():
    def trial(rng):
        data = rng.choice(texts()).encode() if rng.random() < 0.8 else as_json(rng.choice(files()))
        return is_accepted(spoil_text(rng, data, YAML))

    fuzz(300, trial)


def paths(value, at=()):
    for parent, key in places(value):
        if parent is value:
            yield (*at, key)
            yield from paths(value[key], (*at, key))


def test_set():
    def word(rng, documents):
        path = spell(rng.choice(list(paths(rng.choice(documents)))))
        path += rng.choice(["", "", "", ".a", "[0]", "[1].name", ".env.A"])
        path = spoil_text(rng, path, TEXTS) if rng.random() < 0.2 else path
        value = anything(rng)
        text = value if isinstance(value, str) else json.dumps(value)
        if rng.random() < 0.3:
            pieces = [each.decode(errors="surrogateescape") for each in YAML]
            text = spoil_text(rng, rng.choice(["[a, b]", "{a: [1], b: 2}", '"a"', "1"]), pieces)
        return f"{path}={text}"

    def trial(rng):
        documents = rng.choice(files())
        words = [word(rng, documents) for _ in range(rng.randint(1, 2))]
        return is_accepted(as_json(documents), words)

    fuzz(250, trial)


@pytest.mark.parametrize("word", ["spec.a=[1]\n---\nb", "spec.roles.work\udcffr.replicas=1"])
def test_set_refuses_what_is_not_one_value_or_not_text(word):
    assert not is_accepted(as_json(files()[0]), [word])


def test_objects_that_the_operator_reads():
    """These come from an API server, not through the reader of files."""
    served = [d for documents in files() for d in documents if kind_of(d) in JOB_KINDS]

    def trial(rng):
        stored = rng.choice(served)
        (spec,) = changed(rng, [stored["spec"]]) or [{}]
        try:
            text = json.dumps(spec, allow_nan=False, ensure_ascii=False).encode()
            json.loads(text, parse_int=lambda digits: float(int(digits)))
        except (ValueError, OverflowError):
            return False  # no API server would store it
        stored = stored | {"spec": spec if isinstance(spec, dict) else {}}
        reader.is_managed_elsewhere(stored)
        found = reader.read(reader.as_written(stored))
        assert bool(found.job) != bool(found.problem)
        return bool(found.job)

    fuzz(150, trial)


def test_an_object_that_is_too_deep_is_invalid():
    deep = json.loads("[" * 600 + "]" * 600)
    stored = kubeflow("JAXJob", {"Worker": replica(pod={"affinity": deep})})
    assert "nested deeper" in reader.read(reader.as_written(stored)).problem
    with pytest.raises(InputError, match="template: nested deeper"):
        load(Job, manifest(template={"spec": {"affinity": deep}}))


def test_a_name_that_is_not_utf_8_is_refused_and_shown():
    with pytest.raises(InputError, match=r'"a\\udcff" is not allowed'):
        load(Job, manifest("a\udcff"))


@pytest.mark.parametrize(("text", "read_as"), [("1e99", str(2**63 - 1)), ("1e-99", "0.000000001")])
def test_a_quantity_is_brought_into_range(text, read_as):
    assert format_quantity(parse_quantity(text)) == read_as


def test_quantities():
    pieces = [*"0123456789.eE+-_ numkKMGTPEi\n²", "Ki", "Ei", "e99", "e-99", "9" * 30, "inf", "NaN"]

    def trial(rng):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 4)))
        try:
            amount = parse_quantity(text if rng.random() < 0.9 else anything(rng))
        except ValueError as error:
            assert "is not a quantity" in str(error)
            return False
        assert isinstance(amount, Decimal) and amount.is_finite() and amount >= 0
        assert parse_quantity(format_quantity(amount)) == amount
        return True

    fuzz(3000, trial)


def aliases(levels, form):
    lines = [f"a{n}: &a{n} {form.replace('*', f'*a{n - 1}')}" for n in range(1, levels)]
    return "\n".join(["a0: &a0 {k: v}", *lines])


HEAD = "apiVersion: paceline.dev/v1\nkind: PacelineJob\nmetadata: {name: a}\n"
ROLE = HEAD + "spec:\n roles:\n  worker:\n   command: [a]\n   "
BOMBS = {
    "aliases": (aliases(30, "[*, *, *, *]"), "once aliases are expanded"),
    "merges": (aliases(30, "{<<: [*, *, *, *]}"), "once aliases are expanded"),
    "aliases of text": (f"a: &a {'x' * 10**6}\nb: [{'*a,' * 1000}]", "once aliases are expanded"),
    "depth by aliases": (aliases(100, "[*]"), "nested deeper"),
    "an alias of itself": ("&a [*a]", "names no anchor"),
    "brackets": ("[" * 10**6, "nested deeper"),
    "closed brackets": ("[" * 10**5 + "]" * 10**5, "nested deeper"),
    "dashes": ("- " * 10**5, "nested deeper"),
    "digits": (f"{ROLE}replicas: {'9' * 10**5}", "must be a whole number"),
    "hexadecimal digits": (f"{ROLE}replicas: 0x{'f' * 10**5}", "must be a whole number"),
    "spaces before a slip": (f"a: b\n{' ' * 10**5}\n]", "not valid YAML"),
    "unknown fields": (HEAD + "".join(f"k{n}: 1\n" for n in range(3000)), "more"),
    "items": ("kind: List\nitems: [" + "{a: 1}," * 6000 + "]", "more"),
    "items by an alias": ("a: &a [1]\nkind: List\nitems: *a", "job.yaml:3: not a manifest"),
    "size": ("#" * (5 << 20), "larger than"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_bomb_is_refused_by_its_kind(name):
    text, said = BOMBS[name]
    with unstalled(), pytest.raises(InputError, match=said):
        read_bundle(read_documents("job.yaml", text.encode()))
