"""Drives Paceline as a user does, through its command, and watches what the job's processes do."""

import contextlib
import json
import os
import subprocess
import sys
import time
import uuid
from functools import partial
from pathlib import Path

import forked_command
import psutil
from host import LocalHost, alive

from paceline.api.documents import to_yaml
from paceline.client.standalone.transport import NoControllerError, Transport
from paceline.home import Home

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "tests/scripts"
# Other projects' files, which are not in this repository. Only tests marked `extra` read them.
PUBLISHED = Path(os.environ.get("PACELINE_TEST_PUBLISHED", ROOT.parent / "shared"))
ACTOR = ["python", str(SCRIPTS / "actor.py")]
TIMEOUT = 150
HANG_SECONDS = 8  # A busy machine keeps a healthy rank silent for less time than this.
MARK = "PACELINE_TEST_MARK"


def until(condition, what=None, timeout=TIMEOUT, pause=0.02):
    """Returns the condition's first true value. In a long wait it looks less often."""
    began = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - began) > timeout:
            raise AssertionError(f"timed out: {what() if callable(what) else what or condition}")
        time.sleep(max(pause, min(waited / 20, 0.1)))
    return value


def note_pid(kind, pid="$$"):
    """A shell command that notes a process in ./events, as an actor notes itself."""
    fields = f'"kind": "{kind}", "round": %s, "pid": %s, "pids": "%s", "time": %s'
    values = f"${{PACELINE_ROUND:-0}} {pid} `readlink /proc/self/ns/pid` `date +%s.%N`"
    return f"printf '{{{fields}}}\\n' {values} >> events"


def manifest(name="job", *, framework="pytorch", policy=None, spec=None, **role):
    role.setdefault("command", ACTOR)
    return {
        "apiVersion": "paceline.dev/v1",
        "kind": "PacelineJob",
        "metadata": {"name": name},
        "spec": {
            "framework": framework,
            "roles": {"worker": role},
            # An actor keeps no state, so it is retried only on request.
            "runPolicy": {"backoffLimit": 3, **(policy or {})},
            **(spec or {}),
        },
    }


def launched(line, name="job", *, framework="mpi", policy=None, spec=None, **worker):
    """A job whose launcher runs `line`. Its workers have no command unless one is given."""
    job = manifest(name, framework=framework, policy=policy, spec=spec)
    job["spec"]["roles"] = {"launcher": {"command": line}, "worker": worker}
    return job


def supervisor_of(user, role, index=0, name="job"):
    wanted = {"job": user.job(name)["metadata"]["uid"], "role": role, "index": index}.items()
    for process in user.processes():
        with contextlib.suppress(psutil.Error, KeyError):
            if wanted <= json.loads(process.environ()["PACELINE_SUPERVISOR"])["hello"].items():
                return process
    raise AssertionError(f"{role}-{index} has no supervisor")


def scale_request(name, job="job", **spec):
    return {
        "apiVersion": "paceline.dev/v1",
        "kind": "ScaleRequest",
        "metadata": {"name": name},
        "spec": {"job": job, **spec},
    }


def scaler(name, job="job", **spec):
    """et-operator's ScaleOut, given `toAdd`, or else its ScaleIn."""
    return {
        "apiVersion": "kai.alibabacloud.com/v1alpha1",
        "kind": "ScaleOut" if "toAdd" in spec else "ScaleIn",
        "metadata": {"name": name},
        "spec": {"selector": {"name": job}, **spec},
    }


def stop_controller(home):
    with contextlib.suppress(NoControllerError):
        pid = Transport(Home(str(home))).call("stop", start=False)["pid"]
        until(lambda: not alive(pid))


class User:
    """Someone in a folder and a namespace of their own."""

    pause = 0.02  # between two looks at a job's status
    host = LocalHost()
    forks, preload = True, ()  # See forked_command.

    def __init__(self, home, folder):
        self.home, self.folder = home, folder
        self.namespace = f"test-{uuid.uuid4().hex[:8]}"
        dropped = ("PACELINE_", "PYTHON", "OMP_", "CUDA_", "PET_")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(dropped)} | {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PACELINE_HOME": str(home),
            MARK: self.namespace,
            # PyTorch asks DNS for the name of its own loopback address; this keeps that at home.
            "RES_OPTIONS": "attempts:0",
        }
        self.environments = []
        self.pod_env = {MARK: self.namespace}  # on a cluster, where `env` does not reach the job
        self._started = []

    def use(self, environment):
        """Jobs get the programs of one of tests/frameworks/environments. Returns where it is."""
        found = subprocess.check_output([ROOT / "tools/framework-env", environment], text=True)
        self.environments.append(folder := Path(found.strip()))
        self.env["PATH"] = f"{folder / 'bin'}{os.pathsep}{self.env['PATH']}"
        return folder

    def argv(self, verb, *arguments):
        scope = [] if verb in ("controller", "convert") else ["-n", self.namespace]
        return [str(BIN / "paceline"), verb, *scope, *map(str, arguments)]

    def execute(self, argv, **options):
        return subprocess.run(argv, capture_output=True, text=True, errors="replace", **options)

    def __call__(self, *arguments, code=0, env=None, input=""):
        """Runs a command. A fork would not do with `env`, which Python may read at its start."""
        is_forked = self.forks and not env
        run = partial(forked_command.run, preload=self.preload) if is_forked else self.execute
        done = run(
            self.argv(*arguments),
            env=self.env | (env or {}),
            cwd=self.folder,
            input=input,
            timeout=2 * TIMEOUT,
        )
        assert done.returncode == code, done.stdout + done.stderr
        assert "paceline/cli" not in done.stderr, done.stderr
        return done

    def start(self, *arguments, env=None, into="printed"):
        """A command in the background. What it prints goes to `self.printed()`."""
        with (self.folder / into).open("ab") as output:
            process = subprocess.Popen(
                self.argv(*arguments),
                env=self.env | (env or {}),
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._started.append(process)
        return process

    def printed(self):
        return (self.folder / "printed").read_text()

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            content if isinstance(content, str) else "---\n".join(map(to_yaml, content))
        )
        return path

    def line_of(self, text):
        """Where `text` last stands in the latest manifest, as an error should name it."""
        lines = (self.folder / "job.yaml").read_text().splitlines()
        return f"job.yaml:{max(at for at, line in enumerate(lines, 1) if text in line)}"

    def file(self, documents):
        return self.write("job.yaml", documents)

    def apply(self, *documents, flags=(), **options):
        return self("apply", "-f", self.file(documents), *flags, **options)

    def run(self, *documents, flags=(), **options):
        return self("run", "-f", self.file(documents), *flags, **options)

    def call(self, name, /, **arguments):
        """Straight to the controller, for polling: the command takes a hundred times as long."""
        return Transport(Home(str(self.home))).call(name, **arguments)

    def job(self, name="job"):
        return self.call("get", namespace=self.namespace, name=name)

    def jobs(self):
        return self.call("list", namespace=self.namespace)["items"]

    def names(self):
        return [job["metadata"]["name"] for job in self.jobs()]

    def delete_jobs(self):
        for job in self.call("list", namespace=None)["items"]:
            address = {field: job["metadata"][field] for field in ("namespace", "name")}
            self.call("delete", **address, force=True)

    def status(self, name="job"):
        return self.job(name)["status"]

    def reaches(self, phase, name="job", **fields):
        """Waits for a status. For a phase of rest, also for its replicas to have gone."""
        wanted = {"phase": phase, **fields}
        if phase in ("Succeeded", "Failed", "Suspended"):
            wanted["replicas"] = 0

        def matches():
            status = self.status(name)
            assert status["phase"] == phase or status["phase"] not in ("Succeeded", "Failed"), (
                status
            )
            return status if all(status.get(k) == v for k, v in wanted.items()) else None

        return until(matches, lambda: f"{wanted} but {self.status(name)}", pause=self.pause)

    def requests(self):
        """The status of each scale request, by name."""
        found = self.call("list_scale_requests", namespace=self.namespace, name=None)["items"]
        return {each["metadata"]["name"]: each["status"] for each in found}

    def request_reaches(self, phase, name, **fields):
        wanted = {"phase": phase, **fields}

        def matches():
            status = self.requests().get(name) or {"phase": None}
            assert status["phase"] == phase or status["phase"] not in ("Succeeded", "Failed"), (
                status
            )
            return status if wanted.items() <= status.items() else None

        return until(matches, lambda: f"{wanted} but {self.requests()}", pause=5 * self.pause)

    def says(self, text, name="job"):
        """Waits for a status with `text` in its message."""

        def matches():
            status = self.status(name)
            return status if text in status["message"] else None

        return until(matches, lambda: f"{text!r} but {self.status(name)}", pause=self.pause)

    def events(self, kind="start", **fields):
        log = self.folder / "events"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        found = (json.loads(line) for line in lines if kind in line)  # polls read many lines
        wanted = {"kind": kind, **fields}.items()
        return [self.seen_from_here(e) for e in found if all(e.get(k) == v for k, v in wanted)]

    def seen_from_here(self, event):
        """With the process ids that this process knows them by."""
        return event

    def remains(self, actor):
        """Whether anything of the actor's replica is kept, for a look after the job's end."""
        return Path(actor["env"]["TORCHELASTIC_ERROR_FILE"]).parent.exists()

    def ranks(self, round_, count, name="job"):
        """The actors of a round, by rank, once `count` of them have started."""
        until(
            lambda: len(self.events(round=round_, job=name)) >= count,
            lambda: f"{count} ranks in round {round_}, but {self.status(name)}",
        )
        return sorted(self.events(round=round_, job=name), key=lambda event: event["rank"])

    def tell(self, actor, code):
        """Has an actor run some Python."""
        self.write("order.new", code).rename(self.folder / actor["order"])

    def finish(self, name="job"):
        self.write(f"finish-{name}", "")
        return self.reaches("Succeeded", name)

    def processes(self):
        """Every process of this user's jobs: all that has their environment, and supervisors."""
        commands = {process.pid for process in self._started}
        uids = [job["metadata"]["uid"] for job in self.jobs()]
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                env = process.environ()
                supervises = any(uid in env.get("PACELINE_SUPERVISOR", "") for uid in uids)
                if supervises or (env.get(MARK) == self.namespace and process.pid not in commands):
                    found.append(process)
        return found

    def pids(self):
        return [process.pid for process in self.processes()]

    def supervisor_pid(self, role, index=0, name="job"):
        return supervisor_of(self, role, index, name).pid

    def controller_pid(self):
        return self.call("status")["pid"]

    def leave(self):
        """Every test also shows that deleting its jobs leaves no process behind."""
        for process in self._started:
            process.kill()
            process.wait()
        self.delete_jobs()
        leaked = self.processes()
        described = [process.cmdline() for process in leaked]
        for process in leaked:
            process.kill()
        assert not described
