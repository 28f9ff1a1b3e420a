"""`apply`, `validate`, `get`, `logs`, `wait` and `delete`."""

import json
import os
import signal
from pathlib import Path

import pytest
import yaml

from harness import ACTOR, alive, manifest, until
from paceline.home import Home
from paceline.supervisor.output.logfile import FILE_BYTES, FILES_KEPT

pytestmark = pytest.mark.installed_command
EXAMPLE = Path(__file__).parents[2] / "examples" / "digits" / "job.yaml"


def test_validate_needs_no_controller(owner):
    assert owner("validate", "-f", EXAMPLE).stdout == "digits is valid\n"
    assert owner("controller", "status").stdout == "not running\n"


def test_a_wrong_last_document_creates_nothing(user):
    refusal = user.apply(manifest("good"), manifest("bad", replcas=2), code=2).stderr
    where = user.line_of("replcas")
    assert f"{where}: spec.roles.worker.replcas: unknown field; did you mean replicas?" in refusal
    assert user.names() == []


def test_files_that_cannot_be_used_are_named(user):
    assert "nope.yaml: cannot read it" in user("apply", "-f", "nope.yaml", code=2).stderr
    assert (
        "no job in it"
        in user("apply", "-f", user.write("empty.yaml", "# none\n---\n"), code=2).stderr
    )
    assert "larger than the limit" in user("apply", "-f", "/dev/zero", code=2).stderr
    assert "--command" in user.apply(manifest(command=None), code=2).stderr


def test_a_frozen_field_needs_replace(user):
    user.apply(manifest(env={"LR": "0.1"}))
    (old,) = user.ranks(1, 1)
    refusal = user.apply(manifest("other"), manifest(env={"LR": "0.2"}), code=2).stderr
    assert "spec.roles.worker.env: cannot change" in refusal
    assert "--replace" in refusal
    assert user.names() == ["job"]
    assert user.apply(manifest(env={"LR": "0.2"}), flags=["--replace"]).stdout == "job replaced\n"
    assert not alive(old["pid"])
    assert until(lambda: user.events()[1:])[0]["env"]["LR"] == "0.2"


def test_a_dry_run_shows_the_replicas_and_changes_nothing(user):
    done = user.apply(manifest(replicas=2, env={"LR": "1e-4"}), flags=["--dry-run", "-o", "json"])
    replicas = json.loads(done.stdout)["items"][0]["replicas"]
    assert [(each["name"], each["env"]["LR"]) for each in replicas] == [
        ("worker-0", "1e-4"),
        ("worker-1", "1e-4"),
    ]
    assert [(each["env"]["RANK"], each["env"]["WORLD_SIZE"]) for each in replicas] == [
        ("0", "2"),
        ("1", "2"),
    ]
    assert user.names() == []


def test_what_get_prints_can_be_applied_again(user):
    user.apply(
        manifest(command=["torchrun", "--nproc-per-node=2", ACTOR[1]], env={"A": "n", "B": "1e-4"})
    )
    for arguments in (["job", "-o", "yaml"], ["-o", "json"]):
        assert (
            user("apply", "-f", "-", input=user("get", *arguments).stdout).stdout
            == "job unchanged\n"
        )


def test_get_lists_selects_and_watches(user):
    labelled = manifest("one")
    labelled["metadata"]["labels"] = {"team": "a"}
    user.apply(labelled, manifest("two", policy={"suspend": True}))
    user.reaches("Running", "one")
    rows = [line.split()[:3] for line in user("get").stdout.splitlines()]
    assert rows == [
        ["NAME", "PHASE", "REPLICAS"],
        ["one", "Running", "1/1"],
        ["two", "Suspended", "0/1"],
    ]
    for selector, name in [("team=a", "one"), ("team!=a", "two"), ("!team", "two")]:
        items = yaml.safe_load(user("get", "-l", selector, "-o", "yaml").stdout)["items"]
        assert [item["metadata"]["name"] for item in items] == [name]
    assert "paceline get" in user("get", "three", code=2).stderr
    for words in (["jobs", "-l", "team"], ["job", "one"], ["job/one"]):
        assert user("get", *words, "-o", "name").stdout == "one\n"
    assert user("suspend", "job/two").stdout == "two suspended\n"
    for refused in (["-l", ""], ["two", "-l", "team"], ["one", "two"]):
        user("get", *refused, "-o", "json", code=2)
    watching = user.start("get", "one", "-w", "-o", "wide")
    until(lambda: "Running" in user.printed())
    user.finish("one")
    until(lambda: "Succeeded" in user.printed())
    assert user.printed().count("DISRUPTIONS") == 1
    watching.send_signal(signal.SIGINT)
    assert watching.wait() == 130


def test_a_tail_counts_whole_lines_and_holds_back_nothing_that_follows(user):
    line = "printf 'a\\nb\\nc'; until [ -e go ]; do sleep 0.05; done; printf 'd\\ne\\nf\\ng\\n'"
    user.run(manifest(framework="generic", command=["sh", "-c", line]), flags=["-d"])
    until(lambda: "c" in user("logs", "job", "--rank", 0).stdout)
    following = user.start("logs", "job", "--rank", 0, "--tail", 2, "-f")
    until(user.printed)
    user.write("go", "")
    assert following.wait() == 0
    assert user.printed() == "b\ncd\ne\nf\ng\n"


def test_logs_of_every_round_can_be_followed_and_filtered(user):
    user.apply(manifest(replicas=2, command=[*ACTOR, "print('round', round_, 'rank', rank)"]))
    following = user.start("logs", "job", "-f")
    os.kill(user.ranks(1, 2)[0]["supervisor"], signal.SIGKILL)
    user.ranks(2, 2)
    user.finish()
    assert following.wait() == 0
    everything = [f"[rank {rank}] round {n} rank {rank}" for n in (1, 2) for rank in (0, 1)]
    assert sorted(user.printed().splitlines()) == sorted(everything)
    assert user("logs", "job", "--rank", 0).stdout == "round 1 rank 0\nround 2 rank 0\n"
    assert user("logs", "job", "--rank", 0, "--tail", 1).stdout == "round 2 rank 0\n"
    assert (
        sorted(user("logs", "job", "--round", 2, "--role", "worker").stdout.splitlines())
        == everything[2:]
    )
    assert "it has worker" in user("logs", "job", "--role", "ps", code=2).stderr


def test_a_flood_of_output_is_rotated_and_deleting_the_job_removes_it(user):
    flood = (
        "import os\nfor _ in range(80): os.write(1, b'\\xff' * 2**20 + b'\\n')\nprint('the end')"
    )
    user.apply(manifest(command=["python", "-c", flood]))
    user.reaches("Succeeded")
    folder = Path(Home(str(user.home)).log_folder(user.job()["metadata"]["uid"]))
    sizes = [file.stat().st_size for file in folder.iterdir()]
    assert len(sizes) == FILES_KEPT
    assert max(sizes) < 1.1 * FILE_BYTES
    assert user.start("logs", "job").wait() == 0
    printed = (user.folder / "printed").read_bytes()
    assert printed.startswith(b"paceline: worker-0: earlier output is gone")
    assert printed.endswith(b"[rank 0] the end\n")
    user("delete", "job")
    assert not folder.parent.exists()


def test_wait(user):
    user.apply(manifest())
    assert user("wait", "job", "--for", "running").stdout == "job Running\n"
    assert "timed out; job is Running" in user("wait", "job", "--timeout", 0.1, code=1).stderr
    assert "--for takes" in user("wait", "job", "--for", "Done", code=2).stderr
    waiting = user.start("wait", "job", "--for", "Suspended")
    user.finish()
    assert waiting.wait() == 1
    user("wait", "job", "--timeout", 0)
