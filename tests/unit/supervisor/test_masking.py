"""What counts as a credential, the forms in which one is found, and what is left alone."""

import base64
import json
import random
import string
import textwrap
from urllib.parse import quote, quote_plus

import pytest

from paceline.diagnosis.exits import describe, diagnose
from paceline.protocol.messages import Exit
from paceline.supervisor.masking import redaction
from paceline.supervisor.masking.mask import Mask, credentials_of

KEY = "wJalrXUt1FEMI/K7mDENG+bPx9fiCYq3Zk4vT8hQ"
OUT_OF_MEMORY = """Traceback (most recent call last):
  File "/srv/training/train.py", line 8080, in main
    loss = model(batch.to("cuda:0"), training=True)
torch.distributed.DistBackendError: Connection to localhost:29500, CUDA out of memory, loss 0.25
"""


@pytest.mark.parametrize("value", ["MADE-UP-SECRET", KEY, 'p@ss w"o\\rd/é', "it's>?a~secret"])
def test_a_value_is_masked_however_it_is_quoted(value):
    mask = Mask([value + "\n"])
    forms = [value, quote(value), quote(value, ""), quote_plus(value), json.dumps(value)[1:-1]]
    forms += [repr(value)[1:-1], repr(value.encode())[2:-1], json.dumps(forms[4])[1:-1]]
    forms += [base64.b64encode(each.encode()).decode() for each in (value, value + "\n")]
    assert {mask.text(f"before {form} after") for form in forms} == {"before *** after"}
    for user in ("a", "ab", "abc"):
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            left = mask.text(encode(f"{user}:{value}".encode()).decode())
            assert "***" in left and len(left.rstrip("=")) <= 11


def test_a_generated_value_is_masked_when_cut_or_wrapped():
    rng = random.Random(1)
    for alphabet in (string.hexdigits[:16], string.ascii_letters + string.digits):
        for _ in range(100):
            key = "".join(rng.choices(alphabet, k=40))
            assert Mask([key]).text(f"{key[:20]}\n{key[20:]} {key[5:19]}...") == "***\n*** ***..."


def test_a_file_is_masked_by_its_lines_and_by_the_credentials_in_it():
    body = textwrap.wrap(base64.b64encode(random.Random(2).randbytes(96)).decode(), 64)
    files = [
        "\n".join(["-----BEGIN KEY-----", *body, "-----END KEY-----"]),
        "[default]\naws_secret_access_key = from-an-ini\n",
        '{"user": "svc", "apiKey": "from-some-json"}',
        "machine a.invalid login me password from-a-netrc",
        "postgres://me:from%20a%20url@db.invalid/x",
    ]
    text = f"[rank0]: {body[0]}\n[rank0]: {body[1]}\n"
    text += "from-an-ini, from-some-json, from-a-netrc, from a url"
    assert Mask(files).text(text) == "[rank0]: ***\n[rank0]: ***\n***, ***, ***, ***"


def test_short_and_ordinary_values_leave_the_text_alone_unless_they_stand_as_values():
    values = ["", "1", "e", "true", "8080", "0.25", "train", "memory", "training", "localhost"]
    mask = Mask([*values, "cuda:0", "distributed", "main", "hunter2", "/srv/training/other/x"])
    assert mask.text(OUT_OF_MEMORY) == OUT_OF_MEMORY
    assert mask.text("pass=memory, 'train', hunter2, hunter22") == "pass=***, '***', ***, hunter22"


def test_a_pin_or_a_short_password_is_masked_as_a_whole_token_but_a_count_is_not():
    mask = Mask(["2027", "sesame", "x7!", "abc", "512"])
    said = "wrong PIN 2027. Tried sesame, (abc) and x7! for me:2027@db"
    assert mask.text(said) == "wrong PIN ***. Tried ***, (***) and *** for me:***@db"
    kept = "2027-01-01T00:00:00.2027Z [rank 512, round 2027] Step 2027 loss 0.2027 in /abc/sesames"
    assert mask.text(kept) == kept


def test_some_credentials_show_by_their_shape():
    text = (
        "https://me:p@ss@a.invalid/x?id=7&X-Amz-Signature=ab12 'Authorization': 'Bearer abcdefgh'"
    )
    hidden = "https://me:***@a.invalid/x?id=7&X-Amz-Signature=*** 'Authorization': 'Bearer ***'"
    assert Mask().text(f"{text} hf_{'a' * 34}") == hidden + " ***"
    assert Mask().text(hidden) == hidden


def test_credentials_are_known_by_their_names():
    names = "HF_TOKEN WANDB_API_KEY AWS_SECRET_ACCESS_KEY PGPASSWORD MYSQL_PWD SENTRY_DSN"
    others = "PWD OLDPWD TOKENIZERS_PARALLELISM MAX_TOKENS HF_TOKEN_PATH SSH_AUTH_SOCK SORT_KEY"
    env = {name: name.lower() for name in f"{names} {others} PAD_TOKEN".split()}
    env |= {"COMET_KEY": KEY, "PIP_INDEX_URL": "https://me:in-a-url@a.invalid/"}
    command = ["sh", "-c", "A_TOKEN=in-a-line train --hub-token flag --api-key $KEY --lr 0.001"]
    expected = {*names.lower().split(), KEY, "in-a-url", "in-a-line", "flag"}
    assert set(credentials_of(env, command)) == expected


def test_a_mounted_secret_is_read_again_and_masked_before_a_tail_is_cut(tmp_path, monkeypatch):
    for name, empty in {"_mask": Mask(), "_paths": set(), "_stamps": {}}.items():
        monkeypatch.setattr(redaction, name, empty)
    main = {"env": {}, "command": []}
    redaction.learn_secrets({"main": main, "helpers": [], "secrets": {"paths": [str(tmp_path)]}})
    tail = redaction.Tail(12)
    for value, shown in [("the first value", b"*** "), ("its successor", b"*** *** ")]:
        (tmp_path / "key").write_text(value)
        tail.append(f"{value} ".encode())
        assert tail.tail == shown


def test_output_that_nobody_could_mask_is_judged_and_not_quoted():
    shown, private = (Exit(0, 1, 0, tail=OUT_OF_MEMORY, private=each) for each in (False, True))
    assert diagnose(private).cause == diagnose(shown).cause != "Exit"
    assert "localhost" in describe(shown, "worker-0") and "localhost" in diagnose(shown).trace
    assert "localhost" not in describe(private, "worker-0") + repr(diagnose(private))
