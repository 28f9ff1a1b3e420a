"""Recognising Python and torchrun in a role's command."""

import subprocess
import sys

import pytest

from paceline.supervisor.python_command import PythonCommand, parse_python
from paceline.supervisor.torchrun import parse_command, scan_flags, shell_calls


@pytest.mark.parametrize(
    ("command", "parsed"),
    [
        (
            "/opt/python3.12 -u -X utf8 a.py -m",
            PythonCommand(("/opt/python3.12", "-u", "-X", "utf8"), "script", "a.py", ("-m",)),
        ),
        ("python -um pkg x", PythonCommand(("python", "-u"), "-m", "pkg", ("x",))),
        ("python -i a.py", None),
        ("python -", None),
        ("python", None),
        ("ipython a.py", None),
    ],
)
def test_python_commands(command, parsed):
    assert parse_python(command.split()) == parsed


def test_every_flag_of_the_real_torchrun_is_known_and_takes_what_it_takes_there():
    code = """
from torch.distributed.run import get_args_parser
for action in get_args_parser()._actions[1:]:
    for spelling in action.option_strings:
        print(spelling, *["value"][: action.nargs != 0])
"""
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert len(lines) > 40
    for line in lines:
        flags, rest = scan_flags([*line.split(), "train.py"])
        assert (len(flags), rest) == (1, ["train.py"]), line


def test_pet_variables_are_defaults():
    env = {"PET_NPROC_PER_NODE": "4", "PET_MAX_RESTARTS": "7"}
    call = parse_command(["torchrun", "--max-restarts=1", "a.py"], env)
    assert (call.processes(0, 0), call.max_restarts()) == (4, 1)


def test_the_old_launcher_passes_the_local_rank():
    call = parse_command(["python3", "-m", "torch.distributed.launch", "a.py", "x"], {})
    assert call.program("python3") == ["python3", "-u", "a.py", "--local-rank=${local_rank}", "x"]


@pytest.mark.parametrize(
    ("line", "calls"),
    [
        ("torchrun a.py", ["torchrun"]),
        ("cd x && A='b c' exec /v/bin/torchrun a.py | tee log", ["/v/bin/torchrun"]),
        ("set -e\npip install x\npython3 \\\n -m torch.distributed.run a.py", ["python3"]),
        ("torchrun a.py; torchrun b.py", ["torchrun", "torchrun"]),
        ("echo 'x; torchrun a.py'", []),
        ("python a.py --launcher torchrun x # ; torchrun b.py", []),
        ("which torchrun && ./my-torchrun a.py", []),
    ],
)
def test_calls_of_torchrun_in_a_shell_line(line, calls):
    assert [line[at:].split()[0] for at in shell_calls(["bash", "-e", "-lc", line])] == calls
