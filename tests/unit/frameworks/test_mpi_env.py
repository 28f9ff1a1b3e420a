"""MPI and Horovod: what a manifest may say, what a launcher is told, and how its words are read."""

import re
import subprocess
import sys

import pytest

from harness import launched
from paceline.api.documents import read_documents, to_yaml
from paceline.api.manifest import Job
from paceline.diagnosis.error_output import dead_rank
from paceline.diagnosis.exits import describe
from paceline.errors import FieldError
from paceline.formats import read_bundle
from paceline.frameworks import apply_defaults, framework_of, launching
from paceline.frameworks.contract import POD_TRAITS, Peer, ReplicaContext, RuntimeTraits
from paceline.protocol.messages import Exit
from paceline.supervisor.relay.client import parse

PEERS = [Peer("launcher", 0, "10.0.0.1", 1), *(Peer("worker", i, "10.0.1.1", 1) for i in (0, 2))]
RULE = "-" * 74 + "\n"
LOCAL = RuntimeTraits(loopback="lo", shares_hosts=True)


def job_of(line=("mpirun", "a.out"), launcher=None, **options):
    document = launched(list(line), **options)
    document["spec"]["roles"]["launcher"] |= launcher or {}
    return Job.model_validate(document)


def framework_env(job, peers=PEERS, runtime=POD_TRAITS):
    context = ReplicaContext(job, "uid", "launcher", 0, 1, "10.0.0.1", 9, {}, runtime, peers=peers)
    return framework_of(job).build_env(context)


def with_args(*args):
    return {"command": None, "template": {"spec": {"containers": [{"name": "c", "args": [*args]}]}}}


@pytest.mark.parametrize(
    ("mpi", "expected"),
    [
        ({}, "job-worker-0 slots=4\njob-worker-2 slots=4\n"),
        ({"implementation": "Intel"}, "job-worker-0:4\njob-worker-2:4\n"),
        (
            {"implementation": "MPICH", "launcherHasSlots": True},
            "localhost:1\njob-worker-0:4\njob-worker-2:4\n",
        ),
    ],
)
def test_the_hostfile_is_in_the_stated_form_and_each_variable_names_one_in_its_own(mpi, expected):
    told = framework_env(job_of(processes=4, spec={"mpi": mpi}))
    assert told["files"]["/etc/mpi/hostfile"] == expected
    for variable, ending in [
        ("OMPI_MCA_orte_default_hostfile", " slots=4\n"),
        ("PRTE_MCA_prte_default_hostfile", " slots=4\n"),
        ("HYDRA_HOST_FILE", ":4\n"),
        ("I_MPI_HYDRA_HOST_FILE", ":4\n"),
    ]:
        assert told["files"][told["defaults"][variable].format(root="")].endswith(ending)
    assert told["defaults"]["I_MPI_PERHOST"] == "4"


def test_horovod_lists_only_those_who_train_and_one_who_is_back_by_a_new_name():
    workers = [
        Peer("worker", 0, "", 1, training=False),
        Peer("worker", 1, "", 1, attempt=3, rejoined=True),
        Peer("worker", 2, "", 1, attempt=2),
    ]
    files = framework_env(job_of(framework="horovod", processes=2), [PEERS[0], *workers])["files"]
    assert files["/etc/edl/hostfile"] == "job-worker-1-3:2\njob-worker-2:2\n"
    assert files["/etc/mpi/hostfile"] == "job-worker-1-3 slots=2\njob-worker-2 slots=2\n"


def test_locally_the_launcher_has_no_gpus_to_forward_unless_its_role_names_them():
    def withholds(job, runtime):
        return "CUDA_VISIBLE_DEVICES" in framework_env(job, runtime=runtime)["relay"]["withheld"]

    assert withholds(job_of(), LOCAL)
    assert not withholds(job_of(), POD_TRAITS)
    assert not withholds(job_of(launcher={"env": {"CUDA_VISIBLE_DEVICES": "1"}}), LOCAL)


@pytest.mark.parametrize("shares_hosts", [False, True])
def test_plain_hosts_keep_their_own_gpus_and_network_and_limit_threads_only_if_shared(shares_hosts):
    told = framework_env(job_of(), runtime=RuntimeTraits(shares_hosts=shares_hosts))
    assert "CUDA_VISIBLE_DEVICES" in told["relay"]["withheld"]
    assert "OMPI_MCA_btl_tcp_if_include" not in told["defaults"]
    hostfile = told["defaults"]["PRTE_MCA_prte_default_hostfile"].format(root="")
    assert "job-worker-2" in told["files"][hostfile]
    for name in ("OMP_NUM_THREADS", "OMPI_MCA_hwloc_base_binding_policy"):
        assert (name in told["defaults"]) == shares_hosts


def test_loopback_is_not_forced_on_a_command_that_excludes_interfaces():
    job = job_of(["mpirun", "-mca", "btl_tcp_if_exclude", "lo", "a.out"])
    assert "OMPI_MCA_btl_tcp_if_include" not in framework_env(job, runtime=LOCAL)["defaults"]
    assert framework_env(job_of(), runtime=LOCAL)["defaults"]["OMPI_MCA_btl_tcp_if_include"] == "lo"


@pytest.mark.parametrize(
    ("job", "problem"),
    [
        (job_of(launcher={"replicas": 2}), "exactly one launcher"),
        (job_of(launcher={"processes": 2}), "slots are the processes of the role worker"),
        (job_of(launcher={"command": None}), "has no command"),
        (job_of(launcher=with_args("-np", "2")), "name it in `command`"),
        (job_of(spec={"successPolicy": "AllWorkers"}), "the launcher's exit code decides"),
        (job_of(framework="horovod", spec={"mpi": {"launcherHasSlots": True}}), "only in workers"),
    ],
)
def test_what_cannot_work_is_refused(job, problem):
    with pytest.raises(FieldError, match=problem):
        apply_defaults(job)


def test_args_become_the_command_once():
    job, (warning,) = apply_defaults(job_of(launcher=with_args("mpirun", "a.out")))
    assert "without the image's entrypoint" in warning.problem
    assert job.spec.roles["launcher"].pod.spec.containers[0].command == ["mpirun", "a.out"]
    assert apply_defaults(job) == (job, [])


def test_the_command_flag_is_the_launchers_alone():
    text = to_yaml(launched(None)).encode()
    ((job, _),) = read_bundle(read_documents("job.yaml", text), ["mpirun", "a.out"]).jobs
    assert [role.command for role in job.spec.roles.values()] == [["mpirun", "a.out"], None]


@pytest.mark.parametrize(
    ("flags", "warned"),
    [
        ("-np 2", "only with --host-discovery-script"),
        ("--min-np 3 --host-discovery-script x", "--min-np 3"),
        ("--min-np=2 --host-discovery-script x", ""),
        ("-np 3 --min-np 2 --host-discovery-script x", ""),
        ("-np 3 --host-discovery-script x", "-np 3 and no --min-np"),
        ("-np $N --min-np 2 --host-discovery-script x", "keep it at or below 2"),
    ],
)
def test_a_horovodrun_that_cannot_follow_the_workers_gets_a_warning(flags, warned):
    line = ["sh", "-c", f"horovodrun {flags} python a.py"]
    _, warnings = apply_defaults(job_of(line, framework="horovod", replicas=3, minReplicas=2))
    assert [warned in each.problem for each in warnings] == [True] * bool(warned)


@pytest.mark.parametrize(
    ("command", "starts"),
    [
        (["/usr/sbin/sshd", "-De"], True),
        (["sh", "-c", "ssh-keygen -A;sshd -D"], True),
        (["bash", "-c", "service ssh start && sleep infinity"], True),
        (["sh", "-c", "mkdir /run/sshd; cat /etc/ssh/sshd_config"], False),
        (["sleep", "infinity"], False),
    ],
)
def test_only_a_job_that_starts_sshd_gets_keys(command, starts):
    assert launching.ssh_directory(job_of(command=command)) == ("/root/.ssh" if starts else "")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-o A=no -x me@host -p 22 -i key ls -l", ("host", ["ls", "-l"], "x")),
        ("-np2222 -oA=no host -- -odd", ("host", ["-odd"], "n")),
        ("-l", ("", [], "")),
    ],
)
def test_ssh_arguments_are_read_as_ssh_reads_them(arguments, expected):
    assert parse(arguments.split()) == expected


@pytest.mark.parametrize("in_shell", [False, True])
@pytest.mark.parametrize(
    ("flags", "workers", "expected"),
    [
        ("-np 6 --min-np 1", 2, "-np 4 --min-np 1"),
        ("--min-np=5 --verbose --num-proc=6", 2, "--min-np=5 --verbose --num-proc=5"),
        ("-np 4 --min-np 1", 1, "--network-interface=eth0 -np 2 --min-np 1"),
        ("-np $N", 1, "--network-interface=eth0 -np $N"),
        ("-np 4 --min-np 1 --network-interface ib0", 1, "-np 2 --min-np 1 --network-interface ib0"),
        ("-np 3 --min-np 1", 2, "-np 3 --min-np 1"),
        ("-np 6", 2, "-np 6"),
    ],
)
def test_horovodrun_is_fitted_to_the_workers_of_its_round(flags, workers, expected, in_shell):
    def command(flags):
        line = f"horovodrun {flags} --host-discovery-script x python a.py -np 9 --min-np 1"
        return ["sh", "-c", f"horovodrun --check-build && {line}"] if in_shell else line.split()

    job = job_of(command(flags), framework="horovod", processes=2)
    line = "\0".join(command(flags))
    if edit := framework_env(job, PEERS[: 1 + workers])["relay"].get("edit"):
        line = re.sub(edit["pattern"], edit["replacement"], line, count=1)
    assert line.split("\0") == command(expected)


def test_the_interface_of_a_nodes_own_network_is_not_guessed():
    line = ["horovodrun", "-np", "1", "--host-discovery-script", "x", "a.py"]
    job = job_of(line, framework="horovod", template={"spec": {"hostNetwork": True}})
    assert "edit" not in framework_env(job, PEERS[:2])["relay"]
    assert any("--network-interface" in warning.problem for warning in apply_defaults(job)[1])


def test_the_launcher_goes_without_what_only_the_workers_set_unless_it_needs_that():
    needed = {"PATH", "HOME", "OMPI_ALLOW_RUN_AS_ROOT"}
    env = dict.fromkeys({"OMP_NUM_THREADS", "RATE", "BOTH", *needed}, "4")
    relay = framework_env(job_of(env=env, launcher={"env": {"BOTH": "1"}}), runtime=LOCAL)["relay"]
    assert env.keys() & relay["withheld"] == {"OMP_NUM_THREADS", "RATE"}


@pytest.mark.parametrize(
    ("line", "taken", "warned"),
    [
        (["/opt/bin/deepspeed", "a.py"], True, False),
        (["bash", "-ec", "deepspeed /jobs/a.py"], True, False),
        (["sh", "-c", "cd /my/job && A=1 exec deepspeed a.py"], True, False),
        (["python", "-m", "deepspeed.launcher.runner", "a.py"], True, False),
        (["mpirun", "--hostfile=/job/hostfile", "a.out"], True, False),
        (
            ["mpirun", "a.py", "--deepspeed", "ds.json", "--strategy", "deepspeed", "-v"],
            False,
            False,
        ),
        (["sh", "-c", "pip install deepspeed && mpirun deepspeed/a.py"], False, False),
        (["deepspeed", "/job/a.py"], False, True),
        (["deepspeed", "--hostfile", "/etc/mpi/hostfile", "/job/a.py"], False, False),
    ],
)
def test_the_folder_job_is_taken_only_for_a_hostfile_and_never_from_the_user(line, taken, warned):
    job, warnings = apply_defaults(job_of(line))
    assert ("/job" in framework_of(job).directories(job, "launcher")) == taken
    assert ("/job/hostfile" in framework_env(job)["files"]) == taken
    assert bool(warnings) == warned


# A process that cannot be dumped hides its descriptors just as one with a file capability does.
HIDDEN_SSHD = """
import ctypes, os, socket
from paceline.supervisor.relay import host

prctl, SET_DUMPABLE, SET_NAME = ctypes.CDLL(None).prctl, 4, 15
if os.getuid() == 0:
    os.setuid(54321)
prctl(SET_DUMPABLE, 1)
ours, theirs = socket.socketpair()
if not os.fork():
    ours.close()
    prctl(SET_DUMPABLE, 0)
    prctl(SET_NAME, b"sshd")
    theirs.send(b"up")
    theirs.recv(1)
    server = socket.create_server(("127.0.0.1", 0))
    theirs.send(b"%d" % server.getsockname()[1])
    theirs.recv(1)
    os._exit(0)
other = socket.create_server(("127.0.0.1", 0))
ours.recv(2)
early = host.sshd_port(0)
ours.send(b".")
port = int(ours.recv(5))
print(early, host.sshd_port(0) == port, host.sshd_port(port))
"""


def test_an_sshd_that_hides_its_descriptors_is_found_once_it_listens():
    found = subprocess.check_output([sys.executable, "-c", HIDDEN_SSHD], text=True, timeout=60)
    assert found.split() == ["0", "True", "0"]


def said(text):
    return Exit(None, 1, 0, what="the command", tail=text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "mpirun noticed that process rank 3 with PID 0 on node a-worker-7-worker-1 exited on\n"
            "signal 11 (Segmentation fault).",
            (1, 3, "SIGSEGV"),
        ),
        ("=   PID 71 RUNNING AT a-worker-12\n=   EXIT CODE: 9\n", (12, None, "SIGKILL")),
        ("=   PID 71 RUNNING AT a-worker-12\n=   EXIT CODE: 1\n", None),
        ("=   PID 71 RUNNING AT a-worker-1-launcher-0\n=   EXIT CODE: 9\n", None),
    ],
)
def test_a_rank_that_a_signal_killed_is_found_in_its_launchers_words(text, expected):
    found = dead_rank(said(text))
    assert (found and (found[0], found[1].rank, found[1].signal)) == expected


def test_of_open_mpis_framed_messages_the_first_is_quoted():
    text = f"{RULE}There are not enough slots\navailable:\n\n  python\n{RULE}{RULE}So.\n{RULE}"
    assert describe(said(text), "launcher-0").endswith("1: There are not enough slots available:")
    assert describe(said(f"paceline: ssh: no way\n{text}"), "launcher-0").endswith("1: ssh: no way")
