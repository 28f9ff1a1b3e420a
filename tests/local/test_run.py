"""`paceline run` as a stand-in for torchrun, at a terminal and in a pipe."""

import os
import re
import signal
import subprocess

import pexpect
import pytest

from harness import ACTOR, TIMEOUT, alive, manifest, until

pytestmark = pytest.mark.installed_command
SCRIPT = ACTOR[1]


def at_terminal(user, *arguments):
    command, *rest = user.argv("run", *arguments)
    options = {"env": user.env, "cwd": user.folder, "encoding": "utf-8", "timeout": TIMEOUT}
    # As at a real terminal, even if the tests themselves run under nohup.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    return pexpect.spawn(command, rest, dimensions=(24, 100), **options)


def test_output_is_prefixed_and_each_incident_gets_one_line(user):
    code = "print('out', rank); print('err', rank, file=sys.stderr)"
    code += "; 1 / (round_ + rank - 1) and sys.exit(0)"
    done = user("run", "--nproc_per_node=2", "--max_restarts=3", SCRIPT, code)
    assert {"[rank 0] out 0", "[rank 1] out 1"} == set(done.stdout.splitlines())
    ours = [
        line
        for line in done.stderr.splitlines()
        if re.match("paceline: (round|actor.* after)", line)
    ]
    assert ours[0] == (
        "paceline: round 1: rank 0 (worker-0) exited with code 1: ZeroDivisionError: "
        "division by zero; restarting (failure 1 of 3 allowed)"
    )
    assert re.fullmatch(
        r"paceline: actor-\w{5} succeeded after \w+ \(2 rounds, 1 failure\)", ours[1]
    )
    assert "[rank 0] err 0" in done.stderr


def test_torchruns_flags(user):
    user.write(
        "package/__main__.py", "import os, sys; print(os.environ['WORLD_SIZE'], sys.argv[1:])"
    )
    awkward = ["--name", "-f", "$$", "$(HOME)", "a b; c", "${local_rank}"]
    flags = [
        "--standalone",
        "--nnodes",
        "2:4",
        "--nproc",
        "2",
        "--master_port=1",
        "--name=job",
        "-m",
    ]
    done = user("run", *flags, "package", *awkward)
    assert f"[rank 3] 4 {[*awkward[:-1], '1']}" in done.stdout
    assert "--master-port has no effect here" in done.stderr
    assert "standalone" not in done.stderr
    role = user.job()["spec"]["roles"]["worker"]
    assert [role[size] for size in ("minReplicas", "replicas", "maxReplicas")] == [2, 2, 4]
    done = user(
        "run", "--max_restarts", 0, "--no-python", "sh", "-c", "echo $RANK; exit 42", code=42
    )
    assert done.stdout == "[rank 0] 0\n"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (
            ["--nproc-per-node", "0", SCRIPT],
            "--nproc-per-node must be a whole number of at least 1",
        ),
        (["--nnodes", "3:2", SCRIPT], "--nnodes must be a whole number of at least 3"),
        (["--nnodes", "5000", SCRIPT], "--nnodes: the job would have 5000 ranks"),
        (["--max-restrats", "1", SCRIPT], "did you mean --max-restarts?"),
        (["--name", "My_Job", SCRIPT], '--name: "My_Job" is not allowed'),
        (["--context", "prod", SCRIPT], "context prod"),
        (["missing.py"], "the script missing.py does not exist"),
        (["--no-python", "missing"], "the command missing was not found"),
        ([], "no script"),
    ],
)
def test_bad_usage_exits_2_and_creates_nothing(user, arguments, said):
    assert said in user("run", *arguments, code=2).stderr
    assert user.names() == []


def test_a_live_name_is_refused_and_a_finished_one_runs_again(user):
    assert user("run", "--detach", "--name", "job", SCRIPT).stdout == "job\n"
    assert "paceline delete job" in user("run", "--name", "job", SCRIPT, code=2).stderr
    user.finish()
    user("run", "--name", "job", SCRIPT)
    assert len(user.events()) == 2


def test_ctrl_c_stops_the_job_and_a_second_ends_the_grace_period(user):
    stubborn = "spawn(start_new_session=True); on_term(lambda: None)"
    job = manifest(processes=2, command=[*ACTOR, stubborn], policy={"gracePeriodSeconds": 3600})
    terminal = at_terminal(user, "-f", str(user.write("job.yaml", [job])))
    user.ranks(1, 2)
    terminal.sendintr()
    terminal.expect("Ctrl-C again")
    until(lambda: len(user.events("term")) == 2)
    terminal.sendintr()
    terminal.expect("job was stopped")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 130
    assert user.processes() == []
    assert user.status()["reason"] == "Cancelled"


def test_a_lost_terminal_leaves_the_job_running(user):
    terminal = at_terminal(user, "--name", "job", SCRIPT)
    (rank,) = user.ranks(1, 1)
    terminal.ptyproc.fileobj.close()
    until(lambda: not terminal.isalive())
    assert alive(rank["pid"])
    assert user.finish()["round"] == 1


def test_run_waits_through_a_suspension_and_ends_when_the_job_is_deleted(user):
    run = user.start("run", "--name", "job", SCRIPT)
    user.ranks(1, 1)
    user("suspend", "job")
    until(lambda: "job is Suspended" in user.printed())
    user("delete", "job")
    assert run.wait() == 1
    assert "job was deleted" in user.printed()


def test_breakpoint_works_in_rank_0(user):
    user.write(
        "debug.py",
        "import os\nanswer = 6\nif os.environ['RANK'] == '0':\n    breakpoint()\nprint('done')",
    )
    terminal = at_terminal(user, "--nproc-per-node", "2", "debug.py")
    terminal.expect_exact("[rank 0] (Pdb) ")
    terminal.sendline("p answer * 7")
    terminal.expect_exact("[rank 0] 42")
    terminal.expect_exact("(Pdb) ")
    terminal.sendline("c")
    terminal.expect_exact("[rank 0] done")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0


def test_piped_input_reaches_rank_0_whole_and_no_other(user):
    user.write("count.py", "import sys; print(len(sys.stdin.read()))")
    for size in (5, 1_000_000):
        done = user("run", "--nproc-per-node", 2, "count.py", input="x" * size)
        assert set(done.stdout.splitlines()) == {f"[rank 0] {size}", "[rank 1] 0"}


def test_a_progress_bar_is_drawn_in_place_and_fits_the_terminal(user):
    bar = "from tqdm import tqdm; bar = tqdm(total=4, mininterval=0, disable=rank > 0 or None)"
    terminal = at_terminal(user, "--name", "job", "--nproc-per-node", "2", SCRIPT, bar)
    first, second = user.ranks(1, 2)
    terminal.expect(r"\[rank 0\] +0%[^\r\n]*\]")
    assert len(terminal.after) <= 100
    user.tell(first, "bar.update(2)")
    terminal.expect(r"\r\x1b\[K\[rank 0\] +50%[^\r\n]*\]")
    assert "\n" not in terminal.before
    user.tell(second, "print('aside')")
    terminal.expect(r"\r\x1b\[K\[rank 1\] aside\r\n\[rank 0\] +50%")
    os.kill(terminal.pid, signal.SIGTERM)
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 143


def test_ranks_see_a_terminal_only_if_the_user_does(user):
    user.write("tty.py", "import sys; print('terminal:', sys.stdout.isatty(), sys.stderr.isatty())")
    assert "terminal: False False" in user("run", "tty.py").stdout
    at_terminal(user, "tty.py").expect_exact("terminal: True True")


def test_ctrl_c_stops_the_job_though_it_also_ends_the_reader_of_the_output(user):
    command = user.argv("run", "--name", "job", SCRIPT, "on_term(lambda: None)")
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=user.env, cwd=user.folder, **pipes) as run:
        (rank,) = user.ranks(1, 1)
        user.tell(rank, "print('last')")
        next(line for line in run.stdout if b"last" in line)
        run.stdout.close()
        run.send_signal(signal.SIGINT)
        until(lambda: user.events("term"))
        user.tell(rank, "print('unread'); sys.exit(0)")
    assert (run.returncode, user.status()["reason"]) == (130, "Cancelled")


@pytest.mark.parametrize(
    ("line", "code", "said"),
    [
        ("run --name job --no-python echo a > /dev/full", 1, "No space left on device"),
        ("get -o json > /dev/full", 1, "No space left on device"),
        ("run --no-python echo a >&- <&-", 0, "succeeded"),
    ],
)
def test_output_that_cannot_be_written_gives_no_traceback(user, line, code, said):
    command = ["sh", "-c", f"paceline {line.replace(' ', f' -n {user.namespace} ', 1)}"]
    done = subprocess.run(command, env=user.env, capture_output=True, text=True)
    assert (done.returncode, said in done.stderr) == (code, True), done.stderr
    assert "Traceback" not in done.stderr
