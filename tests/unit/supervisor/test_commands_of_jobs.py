"""Recognising Python and launchers in a role's command."""

import subprocess
import sys

import pytest

from paceline.protocol.commands.launchers import (
    LauncherCall,
    escaping_call,
    hidden_launch,
    parse_launch,
    shell_calls,
)
from paceline.protocol.commands.python import PythonCommand, parse_python
from paceline.protocol.commands.torchrun import parse_command, scan_flags
from paceline.supervisor.launch.translation import map_devices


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
        ("accelerate config default; accelerate \\\n launch a.py", ["accelerate"]),
        ("pip install deepspeed && A=1 /v/bin/deepspeed a.py --deepspeed x", ["/v/bin/deepspeed"]),
        ("python -m accelerate.commands.launch a.py | tee log", ["python"]),
        ("python -m accelerate.commands.accelerate_cli env; cd deepspeed && ls", []),
        ("deepspeed --help > /dev/null && python a.py", []),
    ],
)
def test_calls_of_launchers_in_a_shell_line(line, calls):
    assert [line[at:].split()[0] for at in shell_calls(["bash", "-e", "-lc", line])] == calls


@pytest.mark.parametrize(
    ("command", "launch"),
    [
        (
            "/v/bin/accelerate launch --cpu a.py",
            LauncherCall("accelerate launch", ("--cpu", "a.py")),
        ),
        ("accelerate-launch a.py", LauncherCall("accelerate launch", ("a.py",))),
        (
            "python3 -u -m accelerate.commands.accelerate_cli launch a.py",
            LauncherCall("accelerate launch", ("a.py",), ("python3", "-u")),
        ),
        (
            "python -m deepspeed.launcher.runner a.py",
            LauncherCall("deepspeed", ("a.py",), ("python",)),
        ),
        ("accelerate env", None),
        ("python deepspeed", None),
    ],
)
def test_commands_that_are_another_launcher(command, launch):
    assert parse_launch(command.split()) == launch


@pytest.mark.parametrize(
    ("line", "hidden_in_a_line", "escapes_from_a_file"),
    [
        ("accelerate launch a.py; timeout 1h deepspeed a.py", "", ""),
        ("pip install deepspeed && uv run a.py --strategy deepspeed -v", "", ""),
        ("/v/bin/deepspeed a.py", "", "/v/bin/deepspeed"),
        ("python -m deepspeed.launcher.runner a.py", "", "python -m deepspeed.launcher.runner"),
        ("conda run -n env --live-stream deepspeed a.py", "deepspeed", "deepspeed"),
        ('"$V/bin/accelerate" launch a.py', "accelerate", "accelerate"),
    ],
)
def test_calls_that_our_stand_in_would_miss(line, hidden_in_a_line, escapes_from_a_file):
    assert hidden_launch(["sh", "-c", line]) == hidden_in_a_line
    assert escaping_call(line) == escapes_from_a_file


@pytest.mark.parametrize(
    ("granted", "chosen", "visible"),
    [
        ("4,5,6", "0,2", "4,6"),
        ("4,5,6", "5,6", "5,6"),
        ("GPU-a,GPU-b", "1", "GPU-b"),
        ("1,0", "1,0", "1,0"),
        ("4,5", None, "4,5"),
        ("", "0,1", ""),
    ],
)
def test_a_launcher_chooses_among_the_replicas_own_gpus(granted, chosen, visible):
    assert map_devices(granted, chosen) == visible


def test_a_launcher_cannot_choose_more_gpus_than_the_replica_has():
    with pytest.raises(ValueError, match="asks for the GPUs 0,1,2, but this replica has 2"):
        map_devices("4,5", "0,1,2")
