"""A launcher and its hosts, with no framework: what `ssh` does there, and who is blamed."""

import contextlib
import json
import signal
import socket

import pytest

from harness import ACTOR, launched, until

ACT = " ".join(ACTOR)
# What Horovod's command line for a rank looks like.
AS_RANK = f"cd . ; env HOROVOD_RANK=0 {ACT}"

CHECKS = r"""
set -e
cat /etc/mpi/hostfile > hostfile
/etc/mpi/discover_hosts.sh > discovered
env > launcher.env
ssh -o BatchMode=yes -x me@job-worker-1 -p 2222 'echo $PACELINE_ROLE $PACELINE_INDEX' '$OWN' > who
/etc/mpi/kubexec.sh job-worker-0 echo --control-port far-away:7 > call-back
head -c 3000000 /dev/urandom > sent
ssh job-worker-0 'cat; echo said >&2' < sent 2> errors | cat > received
ssh -n job-worker-0 'wc -c' < sent > unread
/etc/mpi/kubexec.sh job-worker-0.job.default.svc 'cat; echo fine' <&- > no-input
ssh job-worker-1.job 'echo $PACELINE_INDEX' > short-name
ssh job-worker-0 'echo $0; grep "^[^:]*:[^:]*:`id -u`:" /etc/passwd | cut -d: -f7' > shells
PATH=${PATH%%:*}:$PWD/real ssh -p 22 elsewhere ls > outside
set +e
{
  ssh job-worker-0 exit 7; echo $?
  ssh job-worker-0 'kill -9 $$'; echo $?
  ssh job-worker-0 no-such-program; echo $?
  ssh job-worker-2 true 2> stranger; echo $?
} > codes
"""


def below_the_launcher(user, naming):
    return user.host.children(user.supervisor_pid("launcher"), naming, recursive=True)


def test_remote_commands_behave_as_under_ssh_and_the_launchers_exit_decides(user):
    worker = {"replicas": 2, "processes": 3, "env": {"OWN": "it's"}, "command": ["sleep", "9999"]}
    user.write("real/ssh", '#!/bin/sh\necho "the real one: $*"').chmod(0o755)
    worker["env"]["PYTHONUNBUFFERED"] = "yes"  # for which the launcher has a default
    user.run(launched(["sh", "-c", CHECKS], **worker))

    def written(name):
        return (user.folder / name).read_text()

    assert written("hostfile") == "job-worker-0 slots=3\njob-worker-1 slots=3\n"
    assert written("discovered") == "job-worker-0:3\njob-worker-1:3\n"
    assert written("who") == "worker 1 it's\n"
    socket.inet_aton(written("call-back").removeprefix("--control-port ").removesuffix(":7\n"))
    assert (user.folder / "received").read_bytes() == (user.folder / "sent").read_bytes()
    assert (written("errors"), written("unread").strip()) == ("said\n", "0")
    assert written("no-input") == "fine\n"
    assert written("short-name") == "1\n"
    used, _, login = written("shells").strip().partition("\n")
    assert used == (login if login.endswith("/bash") else "/bin/sh")
    assert written("outside") == "the real one: -p 22 elsewhere ls\n"
    assert written("codes").split() == ["7", "137", "127", "255"]
    assert "job-worker-2 is not a host of this job, which has job-worker-0" in written("stranger")
    names = {line.partition("=")[0] for line in written("launcher.env").splitlines()}
    assert "PACELINE_JOB" in names
    assert "PYTHONUNBUFFERED" not in names
    assert not names & {"PACELINE_ROLE", "PACELINE_INDEX", "PACELINE_REPLICA_MARK"}
    assert user.reaches("Succeeded")["counts"]["failures"] == 0


@pytest.mark.once("local")
def test_signals_pass_through_and_nothing_outlives_a_hang_up_or_a_round(user):
    hooks = "signal.signal(signal.SIGUSR1, lambda *_: note('usr1')); on_term(lambda: None); spawn()"
    user.write("hooks", hooks + "; spawn(start_new_session=True)")
    # Input that nobody reads must not hold a signal up.
    line = f"""yes | ssh job-worker-0 'exec {ACT} "`cat hooks`"'; sleep 9999"""
    user.apply(launched(["sh", "-c", line], policy={"gracePeriodSeconds": 1}))
    (remote,) = user.ranks(1, 1)
    near, detached = (event["child"] for event in user.events("child"))
    (stand_in,) = below_the_launcher(user, "standin.py")
    user.host.kill(stand_in, signal.SIGUSR1)
    until(lambda: user.events("usr1"))
    user.host.kill(stand_in)
    until(lambda: not user.host.alive(remote["pid"]) and not user.host.alive(near))
    assert len(user.events("term")) == 1
    user("restart", "job")
    user.ranks(2, 1)
    assert not user.host.alive(detached)


def test_a_host_obeys_only_its_own_launcher_and_no_key_is_shown(user):
    user.apply(launched(["sh", "-c", f"ssh job-worker-0 {ACT}"]))
    (actor,) = user.ranks(1, 1)
    stand_in, *_ = below_the_launcher(user, "hosts.json")
    (path,) = (word for word in user.host.command_line(stand_in) if word.endswith("hosts.json"))
    mode, text = user.host.read(stand_in, path)
    assert mode & 0o077 == 0
    host = json.loads(text)["hosts"]["job-worker-0"]

    request = json.dumps({"line": "touch intruded"}).encode()
    frame = b"\1" + len(request).to_bytes(4) + request
    for sent in (bytes(64) + frame, frame * 1000, b"slow"):
        with socket.create_connection((host["address"], host["port"]), 60) as connection:
            answer = connection.makefile("rb")
            assert len(answer.read(49)) == 49
            connection.sendall(sent)
            try:
                assert answer.read() == b""
            except ConnectionResetError:
                assert sent != b"slow"
    assert not (user.folder / "intruded").exists()

    shown = [str(user.job()), user("logs", "job").stdout, str(actor["env"])]
    shown += [str(user.host.command_line(pid)) for pid in user.pids()]
    secret, fingerprint = host["key"].split(".")  # with the second, the launcher insists on TLS
    assert len(secret) == len(fingerprint) == 64
    assert not any(secret in text for text in shown)
    assert user.finish()["round"] == 1


@pytest.mark.once("local")
def test_a_daemons_ranks_get_the_grace_period_and_their_exit_with_0_is_no_success(user):
    # Like Open MPI's, this daemon dies of SIGTERM at once. Its rank takes its time.
    user.write("orted", "#!/usr/bin/python3\nimport subprocess, sys\nsubprocess.run(sys.argv[1:])")
    (user.folder / "orted").chmod(0o755)
    user.write("hooks", "on_term(lambda: None)")
    user.apply(launched(["ssh", "job-worker-0", f'./orted {ACT} "`cat hooks`"']))
    (rank,) = user.ranks(1, 1)
    daemon = user.host.parent(rank["pid"])
    user("restart", "job")
    until(lambda: user.events("term"))
    user.tell(rank, "note('saved'); sys.exit(0)")
    (second,) = user.ranks(2, 1)
    assert user.events("saved")
    assert not user.host.alive(daemon)

    user.host.kill(user.host.parent(second["pid"]))
    user.ranks(3, 1)
    incident = user.status()["incident"]
    assert incident["message"] == "orted of worker-0 was killed by SIGKILL"
    assert user.finish()["counts"] == {"failures": 1, "disruptions": 1, "resizes": 0}


@pytest.mark.once("local")
@pytest.mark.parametrize("starter", ["./orted", "HOROVOD_RANK=0"])
def test_after_a_failure_a_ranks_own_handler_finishes_its_save(user, starter):
    user.write("orted", "#!/usr/bin/python3\nimport subprocess, sys\nsubprocess.run(sys.argv[1:])")
    (user.folder / "orted").chmod(0o755)
    user.write("hooks", "on_term(lambda: (time.sleep(2), note('saved'), sys.exit())); note('set')")
    command = ["ssh", "job-worker-0", f'{starter} {ACT} "`cat hooks`"']
    user.apply(launched(command, replicas=2, policy={"backoffLimit": 0}))
    until(lambda: user.events("set"))
    user.host.kill(user.supervisor_pid("worker", 1))
    user.reaches("Failed")
    assert user.events("saved")


# Like Open MPI's, it starts the launcher's own ranks beside its ssh, and dies of SIGTERM at once.
MPIRUN = """#!/usr/bin/python3
import subprocess, sys
remote = subprocess.Popen(["ssh", "job-worker-0", "exec sleep 9999"])
subprocess.run(sys.argv[1:])
"""


@pytest.mark.once("local")
def test_the_launchers_own_ranks_get_the_grace_period_too(user):
    user.write("mpirun", MPIRUN).chmod(0o755)
    line = ["./mpirun", *ACTOR, "on_term(lambda: None)"]
    user.apply(launched(line, spec={"mpi": {"launcherHasSlots": True}}))
    (rank,) = user.ranks(1, 1)
    user("restart", "job")
    until(lambda: user.events("term"))
    user.tell(rank, "note('saved'); sys.exit(0)")
    user.ranks(2, 1)
    assert user.events("saved")
    assert user.finish()["counts"]["failures"] == 0


def test_horovodrun_asks_for_no_more_than_its_round_has_and_no_sshd_is_waited_for(user):
    user.write("horovodrun", '#!/bin/sh\necho "$@" > asked').chmod(0o755)
    line = "./horovodrun -np 4 --min-np 1 --host-discovery-script /etc/edl/discover_hosts.sh a.py"
    worker = {"processes": 2, "command": ["sh", "-c", "exec sleep 9999; sshd"]}
    ran = user.run(launched(["sh", "-c", line], framework="horovod", **worker))
    interface, *rest = (user.folder / "asked").read_text().split()
    assert interface in ("--network-interface=lo", "--network-interface=eth0")
    assert rest[:4] == ["-np", "2", "--min-np", "1"]
    assert "horovodrun gets -np 2" in ran.stderr + ran.stdout


def test_the_launcher_waits_for_its_workers_and_says_why(user):
    gate = {"name": "gate", "command": ["sh", "-c", "until [ -e open ]; do sleep 0.1; done"]}
    job = launched(["ssh", "job-worker-0", "true"], policy={"backoffLimit": 0})
    job["spec"]["roles"]["worker"]["template"] = {"spec": {"initContainers": [gate]}}
    # Only args, as where the image's entrypoint would run them.
    command = job["spec"]["roles"]["launcher"].pop("command")
    containers = [{"name": "main", "args": command}]
    job["spec"]["roles"]["launcher"]["template"] = {"spec": {"containers": containers}}
    assert "without the image's entrypoint" in user.apply(job).stderr
    user.says("waiting for worker-0")
    user.write("open", "")
    assert user.reaches("Succeeded")["round"] == 1


@pytest.mark.once("local")
def test_a_workers_own_command_that_fails_is_that_workers_failure(user):
    job = launched(["sleep", "9999"], command=["sh", "-c", "echo no disk >&2; exit 3"])
    job["spec"]["runPolicy"] = {"backoffLimit": 0}
    user.run(job, code=3)
    assert "the command of worker-0 exited with code 3: no disk" in user.status()["message"]


@pytest.mark.local
def test_locally_the_supervisor_takes_the_place_of_sshd(user):
    sshd = ["sh", "-c", "touch set-up && /usr/sbin/sshd -De -f /no/such/file"]
    ran = user.run(launched(["ssh", "job-worker-0", "echo I am $PACELINE_ROLE"], command=sshd))
    assert "I am worker" in ran.stdout
    assert "the supervisor replaces sshd" in ran.stderr
    assert not (user.folder / "set-up").exists()


# Starts a rank on each host once, as Horovod does, and notes whom it sees.
DRIVER = f"""
while [ ! -e finish-job ]; do
  /etc/edl/discover_hosts.sh > draft; mv draft listed
  for host in `cut -d: -f1 listed`; do
    mkdir seen-$host 2> /dev/null && ssh -n $host '{AS_RANK}' &
  done
  sleep 0.1
done
"""


def test_an_elastic_host_drains_after_it_is_delisted_and_comes_back_under_a_new_name(user):
    def lists(*names):
        path = user.folder / "listed"
        until(lambda: path.exists() and path.read_text().split() == [f"{n}:1" for n in names])

    sizes = {"replicas": 2, "minReplicas": 1, "maxReplicas": 2}
    user.apply(launched(["sh", "-c", DRIVER], framework="horovod", **sizes))
    first, second = user.ranks(1, 2)
    lists("job-worker-0", "job-worker-1")

    user.host.kill(second["pid"])
    again = user.ranks(1, 3)[2]
    lists("job-worker-0", "job-worker-1-1")
    assert user.status()["incident"]["message"] == "a rank of worker-1 was killed by SIGKILL"

    user("scale", "job", "--replicas", "1")
    lists("job-worker-0")
    user.says("waiting for worker-1 to stop")
    user.tell(again, "note('drained'); os.abort()")
    until(lambda: not user.host.alive(again["supervisor"]))
    assert user.events("drained")
    assert user.host.alive(first["pid"])
    status = user.finish()
    assert (status["round"], status["counts"]["failures"], status["counts"]["resizes"]) == (1, 1, 1)


@pytest.mark.once("local")
def test_an_elastic_rank_that_its_launcher_gives_up_brings_a_new_name_even_with_exit_0(user):
    user.write("hooks", "on_term(lambda: os._exit(0))")
    # As under bash, no shell stays above the rank to die of the signal.
    driver = DRIVER.replace(AS_RANK, f'exec env HOROVOD_RANK=0 {ACT} "`cat hooks`"')
    user.apply(launched(["sh", "-c", driver], framework="horovod"))
    user.ranks(1, 1)
    for stand_in in below_the_launcher(user, "standin.py"):
        with contextlib.suppress(ProcessLookupError):
            user.host.kill(stand_in, signal.SIGTERM)
    user.ranks(1, 2)
    assert (user.folder / "seen-job-worker-0-1").exists()
    assert user.finish()["round"] == 1
