"""Types the first job's page and the README into a shell, as a new user would."""

import re
import shutil
import subprocess

import pytest
from manual import BLOCKS, commands

from harness import ROOT, TIMEOUT, until

ENDLESS = re.compile(r"paceline (top|dashboard|logs .*-f|get .*-w)\b")


def type_in(user, page):
    """Returns what each line printed. A block that begins with a file's name is saved as that."""
    printed, endless = {}, []
    options = {"cwd": user.folder, "env": user.env | {"BROWSER": "true"}}
    try:
        for block in (block for block in BLOCKS if block.page == page):
            if named := re.match(r"# (\w+\.(py|yaml))\n", block.text):
                user.write(named[1], block.text)
            for line in block.lines():
                # test_package.py installs, and tests/unit/test_docs.py parses all the rest.
                if not any(w[0] == "paceline" for w in commands(line)) or "--context" in line:
                    continue
                if ENDLESS.match(line):
                    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
                    argv = ["bash", "-c", f"exec {line}"]
                    endless.append(subprocess.Popen(argv, **quiet, **options))
                    continue
                argv = ["bash", "-eo", "pipefail", "-c", line]
                done = user.execute(argv, input="", timeout=2 * TIMEOUT, **options)
                assert done.returncode == 0, f"{block}: {line}\n{done.stdout}{done.stderr}"
                printed[line.partition("#")[0].strip()] = done.stdout + done.stderr
        until(lambda: all(map(_is_settled, _statuses(user))), lambda: _statuses(user), pause=0.2)
        assert [process.args for process in endless if process.poll()] == []
    finally:
        for process in endless:
            process.terminate()
            process.wait()
    return printed


def _statuses(user):
    return [job["status"] for job in user.call("list", namespace=None)["items"]]


def _is_settled(status):
    assert status["phase"] != "Failed", status
    is_whole = all(role["active"] == role["desired"] for role in status["roles"].values())
    return status["phase"] == "Succeeded" or (status["phase"] == "Running" and is_whole)


@pytest.mark.slow
def test_the_first_job_goes_as_its_page_says(owner):
    printed = type_in(owner, "docs/start/first-job.md")
    run = next(text for line, text in printed.items() if "--name crash" in line)
    assert re.search(r"step 30/60.*resuming after step 30.*step 60/60", run, re.DOTALL)
    assert "RuntimeError: on purpose" in printed["paceline why crash"]
    assert "goodput" in printed["paceline report crash"]
    assert "Suspended" in printed["paceline get train"]
    assert [status["phase"] for status in _statuses(owner)] == ["Succeeded"]


@pytest.mark.slow
def test_the_readmes_local_commands_run(owner):
    shutil.copytree(ROOT / "examples", owner.folder / "examples", ignore=lambda *_: ["out"])
    owner.write("train.py", "import os; print('rank', os.environ['RANK'])")
    assert any(line.startswith("paceline run") for line in type_in(owner, "README.md"))
    assert _statuses(owner)


def test_the_starter_manifest_runs_in_an_empty_folder(user):
    assert user.execute(["paceline", "init"], env=user.env, cwd=user.folder).returncode == 0
    assert "Hello from rank 1 of 2" in user("run", "-f", "job.yaml").stdout
