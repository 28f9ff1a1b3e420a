"""Restart policies, the retry budget, and who gets the blame. tests/controller has more cases."""

import shlex
import signal
import subprocess

import pytest

from harness import ACTOR, HANG_SECONDS, manifest, note_pid, until


def conditions(status):
    return {each["type"] for each in status["conditions"] if each["status"] == "True"}


def test_one_ranks_death_moves_the_whole_group_to_one_new_round(user):
    user.apply(manifest(replicas=2, processes=2))
    before = user.ranks(1, 4)
    user.host.kill(before[2]["pid"])
    after = user.ranks(2, 4)
    assert not any(user.host.alive(actor["pid"]) for actor in before)
    assert {actor["supervisor"] for actor in after} == {actor["supervisor"] for actor in before}
    status = user.finish()
    assert (status["round"], status["counts"]) == (
        2,
        {"failures": 1, "disruptions": 0, "resizes": 0},
    )
    assert (status["incident"]["rank"], status["incident"]["exitCode"]) == (2, 137)
    assert status["roles"]["worker"] == {"desired": 2, "active": 0, "succeeded": 2, "failed": 1}


@pytest.mark.once("local")
@pytest.mark.parametrize(
    ("policy", "code", "tries", "reason"),
    [
        ("OnFailure", 1, 3, "BackoffLimitExceeded"),
        ("ExitCode", 127, 1, "PermanentError"),
    ],
)
def test_restart_policies(user, policy, code, tries, reason):
    job = manifest(
        command=[*ACTOR, f"sys.exit({code})"], restartPolicy=policy, policy={"backoffLimit": 2}
    )
    user.run(job, code=code)
    status = user.status()
    assert (status["phase"], status["reason"], status["exitCode"]) == ("Failed", reason, code)
    assert len(user.events()) == status["counts"]["failures"] == tries
    assert conditions(status) == {"Failed"}
    assert f"code {code}" in user("wait", "job", code=1).stderr


def test_the_hint_after_a_failure_is_a_command_that_shows_the_culprits_output(user):
    job = manifest(command=[*ACTOR, "print('mine'); sys.exit(3)"], restartPolicy="Never")
    hint = user.run(job, code=3).stderr.splitlines()[-1].partition("output: ")[2]
    shown = subprocess.run(shlex.split(hint), env=user.env, capture_output=True, text=True)
    assert shown.stdout == "mine\n"


@pytest.mark.once("local")
def test_with_no_better_culprit_a_lost_connection_is_the_failure(user):
    user.apply(manifest(replicas=2))
    user.tell(user.ranks(1, 2)[1], "raise ConnectionResetError('Connection reset by peer')")
    user.ranks(2, 2)
    assert (
        "rank 1 (worker-1) exited with code 1: ConnectionResetError"
        in user.status()["incident"]["message"]
    )


def test_evictions_spend_no_retries_under_any_policy(user):
    user.apply(manifest(replicas=2, restartPolicy="Never", policy={"backoffLimit": 1}))
    for round_ in range(1, 4):
        user.host.kill(user.ranks(round_, 2)[round_ % 2]["supervisor"], signal.SIGTERM)
    user.ranks(4, 2)
    assert user.finish()["counts"] == {"failures": 0, "disruptions": 3, "resizes": 0}


def test_an_eviction_seen_after_the_exit_that_it_caused_still_decides(user):
    user.apply(manifest(replicas=2, restartPolicy="Never"))
    evicted, other = user.ranks(1, 2)
    user.host.kill(evicted["supervisor"], signal.SIGSTOP)
    user.host.kill(evicted["supervisor"], signal.SIGTERM)
    user.tell(other, "os._exit(143)")
    user.reaches("Restarting")
    user.host.kill(evicted["supervisor"], signal.SIGCONT)
    user.ranks(2, 2)
    assert user.finish()["counts"] == {"failures": 0, "disruptions": 1, "resizes": 0}


def test_a_member_that_finished_runs_again_if_the_group_fails(user):
    user.apply(manifest(replicas=2))
    first, second = user.ranks(1, 2)
    user.tell(first, "sys.exit(0)")
    user.reaches("Running", reason="Finishing")
    user.tell(second, "sys.exit(1)")
    user.ranks(2, 2)
    assert user.finish()["roles"]["worker"]["succeeded"] == 2


@pytest.mark.once("local")
def test_losing_four_replicas_of_six_is_one_incident(user):
    script = note_pid("supervisor", "$PPID") + "; exec sleep 600"
    user.apply(manifest(framework="generic", replicas=6, command=["sh", "-c", script]))

    def started(round_):
        pids = [event["pid"] for event in user.events("supervisor", round=round_)]
        return pids if len(pids) == 6 else None

    doomed = until(lambda: started(1))[2:]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # stopped first, so that all go as one
        for pid in doomed:
            user.host.kill(pid, number)
    until(lambda: started(2))
    assert user.reaches("Running", round=2)["counts"] == {
        "failures": 1,
        "disruptions": 0,
        "resizes": 0,
    }


@pytest.mark.once("local")
@pytest.mark.slow
def test_silence_trips_the_hang_timeout_and_output_does_not(user):
    chatter = "announce()\nwhile not os.path.exists('hush'): print('step'); time.sleep(0.02)"
    timed = {"spec": {"monitor": {"hangTimeoutSeconds": HANG_SECONDS}}}
    user.apply(
        manifest("chatty", command=[*ACTOR, chatter], **timed),
        manifest("silent", policy={"backoffLimit": 1}, **timed),
    )
    status = user.reaches("Failed", "silent")
    assert (status["incident"]["reason"], status["counts"]["failures"]) == ("Hang", 2)
    assert user.reaches("Running", "chatty")["round"] == 1
