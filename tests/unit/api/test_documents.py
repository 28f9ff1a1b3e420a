import codecs
import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.api.documents import MAX_BYTES, read_documents, to_yaml
from paceline.errors import InputError

TEXT = "name: café\nlist:\n- 1\n- |\n  two\n  lines\n"
VALUE = {"name": "café", "list": [1, "two\nlines\n"]}


def read(data):
    return [
        each.value for each in read_documents("f", data.encode() if isinstance(data, str) else data)
    ]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[(word, False) for word in ("no", "n", "Off", "FALSE")],
        *[(word, True) for word in ("on", "y", "Yes")],
        *[
            (word, word)
            for word in ("12:30", "2026-01-01", "oN", "1.2.3", "0x", "_1", "=", "1e999")
        ],
        ("0755", 493),
        ("0o17", 15),
        ("0x1F", 31),
        ("089", 89),
        ("1_000", 1000),
        ("1e-4", 0.0001),
        ("2.0", 2),
        ("~", None),
        ("'no'", "no"),
        ("!!str 1", "1"),
    ],
)
def test_scalars_mean_what_they_mean_to_kubectl(text, value):
    (document,) = read(f"key: {text}")
    assert (document["key"], type(document["key"])) == (value, type(value))


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
        f"---\n# nothing\n---\n\ufeff{TEXT}---\n...\n",
        json.dumps(VALUE, indent="\t"),
    ],
    ids=range(7),
)
def test_files_read_however_they_were_saved(data):
    assert read(data) == [VALUE]


def test_json_objects_may_follow_one_another_and_keep_their_lines():
    one, two = read_documents("f", b'{"a": "\\ud83d\\ude00 \\\\ud83d"}\n{\n\t"b": 1}')
    assert one.value == {"a": "\U0001f600 \\ud83d"}
    assert two.locate(("b",), "wrong") == "f:3: b: wrong"


def test_anchors_and_merges():
    text = "base: &b {x: 1, z: 1}\nother: {z: 2, <<: *b}"
    assert read(text)[0]["other"] == {"x": 1, "z": 2}


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))
TOWER = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100))


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ("a: 1\nb: 2\na: 3", "f:3: a: given twice, first on line 1"),
        ("a:\n\tb: 1", "f:2: not valid YAML or JSON: .*indent with spaces"),
        ("a: [1\nb: 2", "f:2: not valid YAML or JSON: .*begins on line 1"),
        ("a:\xa01\nb: 2", r"f:1: not valid YAML or JSON: .*unusual space '\\xa0'"),
        ("```yaml\na: 1\n```", "f:1: not valid YAML or JSON: .*which are Markdown"),
        ('{\n // why\n "b": 1}', "f:2: .*comment that begins"),
        ("a: *.py", "f:1: not valid"),
        ("a: &loop [*loop]", r"f:1: a\[0\]: \*loop names no anchor"),
        ("a: !!python/object/apply:os.getcwd []", "f:1: a: the tag"),
        ("a: {{ name }}", "placeholder"),
        ("env:\n  N: x", 'f:2: env.N: YAML reads this key as false; quote it: "N"'),
        ("a: .inf", "not a finite number"),
        ("a: 1\nb: \x07", "f:2: contains a control character"),
        ("a: 1\nb: caf\xe9".encode("latin-1"), "f:2: not UTF-8"),
        ("#" * (MAX_BYTES + 1), "limit of 4 MiB"),
        ("[" * 100_000, "limit of 64 levels"),
        (LAUGHS, "limit of 200,000 values"),
        (TOWER, "limit of 64 levels"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_files_are_refused_with_the_line_and_the_cause(data, said):
    with pytest.raises(InputError, match=said):
        read(data)


WORDS = st.sampled_from(["n", "1e-4", "0o17", "12:30", "~", "<<", "1_0", ".inf"]) | st.text()
VALUES = st.recursive(
    st.booleans() | st.integers(-(10**9), 10**9) | WORDS,
    lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner),
    max_leaves=8,
)


@given(VALUES)
def test_what_we_print_reads_back_the_same(value):
    assert read(to_yaml({"key": value})) == [{"key": value}]


@given(
    st.text("a1:-[]{},&*!|>'\"%@#?<\\u \t\n", max_size=30).map(str.encode) | st.binary(max_size=30)
)
def test_any_bytes_give_plain_data_or_a_message(data):
    with contextlib.suppress(InputError):
        values = read(data)
        assert json.loads(json.dumps(values)) == values
