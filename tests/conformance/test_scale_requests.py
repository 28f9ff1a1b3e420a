import json
import re

import pytest

from harness import launched, manifest, scale_request, scaler, until

# Notes its arguments, and ends as the file `code` says once that exists.
SCRIPT = """
printf '%s\\n' "$* $PACELINE_ROLE-$PACELINE_INDEX $WORD" >> calls
until [ -e code ]; do sleep 0.05; done
echo "the script says $(cat code)" >&2
exit $(cat code)
"""


def elastic(replicas, most=4, **role):
    policy = {"backoffLimit": 0}
    sizes = {"replicas": replicas, "minReplicas": 1, "maxReplicas": most}
    return manifest(framework="generic", policy=policy, spec={"warmStart": False}, **sizes, **role)


def indexes(actors):
    return sorted(int(actor["env"]["PACELINE_INDEX"]) for actor in actors)


def calls(user):
    log = user.folder / "calls"
    return log.read_text().splitlines() if log.exists() else []


def answer(user, code):
    user.write("code.new", str(code)).rename(user.folder / "code")


def conditions(status):
    return [(each["type"], each["status"]) for each in status["conditions"]]


def test_requests_in_every_spelling_run_oldest_first_and_go_with_their_job(user):
    user.write("scaler.sh", SCRIPT)
    word = "it's $(touch ran) `touch ran`"
    script = {"script": "scaler.sh --add", "env": [{"name": "WORD", "value": word}]}
    user.apply(
        scaler("z-out", toAdd={"count": 1}, **script),
        scaler("y-in", toDelete={"podNames": ["job-worker-1", "x; touch ran"]}),
        scale_request("x-native", replicas=3),
        scaler("w-in", toDelete={"count": 2}, **script | {"script": "scaler.sh --delete"}),
        elastic(2),
    )
    first = user.ranks(1, 2)
    until(lambda: calls(user))
    assert (
        "waiting for the request z-out"
        in user.request_reaches("Pending", "y-in", reason="Queued")["message"]
    )
    assert indexes(user.events()) == [0, 1], "the newcomer is held back until the script is done"
    assert all(user.host.alive(actor["pid"]) for actor in first)
    answer(user, 0)

    assert user("wait", "scalein/w-in").stdout == "scalerequest/w-in Succeeded\n"
    assert calls(user) == [
        f"--add job-worker-2:1 worker-0 {word}",
        f"--delete job-worker-2:1,job-worker-3:1 worker-0 {word}",
    ]
    assert not (user.folder / "ran").exists()
    assert indexes(user.ranks(5, 1)) == [0]
    listed = json.loads(user("get", "scalerequests", "-o", "json").stdout)["items"]
    assert [
        (r["metadata"]["name"], r["status"]["added"], r["status"]["removed"]) for r in listed
    ] == [
        ("z-out", ["job-worker-2"], []),
        ("y-in", [], ["job-worker-1"]),
        ("x-native", ["job-worker-3"], []),
        ("w-in", [], ["job-worker-2", "job-worker-3"]),
    ]
    assert "skipped 'x; touch ran'" in listed[1]["status"]["message"]
    assert conditions(listed[0]["status"]) == [
        ("Created", "True"),
        ("Scaling", "False"),
        ("ScriptExecuted", "True"),
        ("Succeeded", "True"),
    ]

    assert "scalerequest/z-out unchanged\n" in user("apply", "-f", "job.yaml").stdout
    assert "cannot be changed" in user.apply(scale_request("z-out", add=2), code=2).stderr
    status = user.status()
    assert (status["roles"]["worker"]["desired"], status["counts"]["resizes"]) == (1, 4)
    user("delete", "job", "--force")
    until(lambda: not user.requests(), user.requests, pause=user.pause)


def test_a_request_that_cannot_be_met_says_why_and_leaves_training_alone(user):
    user.write("scaler.sh", SCRIPT)
    answer(user, 7)
    line = '[ "$PACELINE_INDEX" != 2 ] || sleep 600'
    gate = {"spec": {"initContainers": [{"name": "gate", "command": ["sh", "-c", line]}]}}
    job = elastic(1, 3, template=gate)
    job["spec"]["runPolicy"]["gracePeriodSeconds"] = 1
    refusals = [
        (scaler("big", toAdd={"count": 3}), "OutOfRange", "4 is out of range"),
        (scaler("all", toDelete={"count": 1}), "OutOfRange", "1 to 3 replicas"),
        (scaler("who", toDelete={"podNames": ["a"]}), "NoSuchReplica", "there are job-worker-0"),
        (scale_request("role", role="ps", add=1), "NoSuchRole", "no role ps"),
        (
            scaler("fails", toAdd={"count": 1}, script="scaler.sh", backoffLimit=1),
            "ScriptFailed",
            "exited with code 7 on try 2: the script says 7",
        ),
        (scaler("slow", toAdd={"count": 2}, timeout=1), "TimedOut", "waiting for worker-"),
        (scaler("lost", "other", toAdd={"count": 1}), "NoSuchJob", "there is no job 'other'"),
    ]
    applied = user.apply(job, *(request for request, _, _ in refusals))
    assert "scalerequest/lost: there is no job 'other'" in applied.stderr
    for request, reason, words in refusals:
        status = user.request_reaches("Failed", request["metadata"]["name"], reason=reason)
        assert words in status["message"]
        assert conditions(status)[-1] == ("Failed", "True")
    assert len(calls(user)) == 2
    assert "code 7" in user("wait", "fails", code=1).stderr

    status = user.reaches("Running", replicas=1, reason="Running")
    assert (status["round"], status["roles"]["worker"]["desired"]) == (1, 1)
    assert not any(status["counts"].values())
    assert [user.host.alive(actor["pid"]) for actor in user.events()] == [True]
    user.finish()
    user.apply(scale_request("late", add=1))
    user.request_reaches("Failed", "late", reason="JobEnded")


def test_a_script_that_is_late_or_withdrawn_is_killed_and_removes_nobody(user):
    hangs = "exec 9> lock; flock -n 9 && echo >> calls; sleep 600 #"
    user.apply(
        elastic(3),
        scale_request("late", remove=1, script=hangs, timeoutSeconds=1),
        scale_request("withdrawn", remove=1, script=hangs, timeoutSeconds=600),
        scale_request("next", removeNames=["worker-0"], script="flock lock true"),
    )
    first = user.ranks(1, 3)
    assert "within 1 s" in user.request_reaches("Failed", "late", reason="TimedOut")["message"]
    until(lambda: len(calls(user)) == 2)
    assert all(user.host.alive(actor["pid"]) for actor in first)
    user("delete", "withdrawn")
    user.request_reaches("Succeeded", "next")
    assert indexes(user.ranks(2, 2)) == [1, 2]

    assert user("scale", "job", "--remove", "job-worker-1").stdout.startswith("scalerequest/job-")
    assert indexes(user.ranks(3, 1)) == [2]


@pytest.mark.once("local")
def test_a_launchers_script_gets_its_hosts_as_the_hostfile_names_them(user):
    user.write("note.sh", 'echo $PACELINE_ROLE $2 $(cat "$1") >> calls; exit $CODE')
    script = "sh note.sh /etc/edl/hostfile"
    sizes = {"minReplicas": 1, "maxReplicas": 2, "processes": 2}
    user.apply(
        launched(["sleep", "600"], framework="horovod", **sizes),
        scale_request("fails", add=1, script=script, env={"CODE": "1"}),
        scale_request("out", add=1, script=script),
        scale_request("in", remove=1, script=script),
    )
    user.request_reaches("Succeeded", "in")
    fails, out, back = calls(user)
    assert fails == "launcher job-worker-1:2 job-worker-0:2"
    # The index has had a turn, so its host has a new name.
    assert re.fullmatch(r"launcher job-worker-1-\d+:2 job-worker-0:2", out)
    assert back == f"{out} {out.split()[1]}"
    status = user.status()
    assert (status["round"], status["counts"]["resizes"], status["replicas"]) == (1, 2, 2)


@pytest.mark.local
def test_a_script_runs_once_and_the_size_changes_once_across_crashes(owner):
    def crash():
        owner.host.kill(pid := owner.controller_pid())
        until(lambda: not owner.host.alive(pid))

    owner.write("scaler.sh", SCRIPT)
    owner.apply(
        elastic(1),
        scaler("out", toAdd={"count": 1}, script="scaler.sh"),
        scaler("again", toAdd={"count": 1}),
    )
    crash()
    owner.request_reaches("Scaling", "out", reason="RunningScript")
    until(lambda: calls(owner))
    crash()
    answer(owner, 0)
    owner.request_reaches("Succeeded", "out")
    crash()
    owner.request_reaches("Succeeded", "again")
    assert indexes(owner.ranks(3, 3)) == [0, 1, 2]
    assert (len(calls(owner)), owner.status()["roles"]["worker"]["desired"]) == (1, 3)

    for names, said in [("worker-3", "it has worker-0, "), ("worker-0,worker-1,worker-2", "range")]:
        assert said in owner("scale", "job", "--remove", names, code=2).stderr


@pytest.mark.cluster
def test_kubectl_takes_every_kind_and_each_shows_its_own_status(user):
    def status(what):
        return json.loads(user.kubectl("get", what, "-o", "json"))["status"]

    requests = [
        scaler("c-out", toAdd={"count": 1}),
        scale_request("b-native", removeNames=["worker-1"]),
        scaler("a-out", toAdd={"count": 1}),
        scaler("vague", toDelete={}),
    ]
    user.kubectl("apply", "-f", user.file([*requests, elastic(1, 2)]))
    user.kubectl("wait", "scaleout/a-out", "--for=condition=ScaleSucceeded", "--timeout=90s")
    out = status("scaleout/c-out")
    assert (out["phase"], out["addPods"]) == ("ScaleSucceeded", ["job-worker-1"])
    assert [(each["type"], each["reason"]) for each in out["conditions"]] == [
        ("Created", "Created"),
        ("Scaling", "ScalingStart"),
        ("ScaleSucceeded", "ScalingOutSucceeded"),
    ]
    assert status("scalerequest/b-native")["phase"] == "Succeeded"
    vague = status("scalein/vague")
    assert (vague["phase"], "count" in vague["message"]) == ("ScaleFailed", True)

    by_pod = scaler("pod", toDelete={"podNames": [user.pod(0)["metadata"]["name"]]})
    user.kubectl("apply", "-f", user.file([by_pod]))
    user("wait", "pod")
    assert status("scalein/pod")["toDeletePods"] == ["job-worker-0"]
    assert indexes(user.ranks(5, 1)) == [1]
    assert user.apply(by_pod).stdout == "scalerequest/pod unchanged\n"

    wrong = [scaler("c-out", toAdd={"count": 2}), scale_request("both", add=1, remove=1)]
    refused = user.kubectl("apply", "-f", user.file(wrong), code=1)
    assert "cannot be changed" in refused
    assert "give one of add" in refused
    user.kubectl("delete", "pj", "job")
    until(lambda: not user.requests(), user.requests, pause=user.pause)
