"""Warm restarts, with small libraries made to do at import all that could go wrong.

Most of them have the name of a framework, such as timm, since no other library is preloaded.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import zipapp

import interpreters
import psutil
import pytest

from harness import ROOT, SCRIPTS, manifest, until
from paceline.supervisor.warm.plan import PreloadPlan

EAGER = """
import os, signal, sys, time
PID = int(os.readlink("/proc/self"))
RANK, LOCAL_RANK, ABOVE = os.getenv("RANK"), os.environ["LOCAL_RANK"], os.environ.get("ABOVE")
os.environ["EAGER_EXPORT"] = "yes"
signal.signal(signal.SIGUSR1, lambda *_: None)
sys.path.append("/added/by/eager")
def pause(): time.sleep(0.02)
"""
PER_JOB = (
    "PACELINE_JOB",
    "PACELINE_REPLICA_MARK",
    "PACELINE_MEMORY",
    "PACELINE_SOCKET",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_ERROR_FILE",
)


@pytest.fixture
def install(user):
    user.env["PYTHONPATH"] = str(user.folder / "site-packages")

    def install(name, source):
        user.write(
            f"site-packages/{name}.py", f"import os\nPID = os.readlink('/proc/self')\n{source}"
        )

    return install


def script(user, imports, value="lib.VALUE"):
    """An actor whose own first lines are `imports`, and that notes `value`."""
    actor = (SCRIPTS / "actor.py").read_text()
    user.write("train.py", f"import os, sys\n{imports}\n{actor}")
    return ["python", "train.py", f"note('saw', value={value}, warm=lib.PID != str(os.getpid()))"]


def rounds(user, count, ranks=1):
    """Restarts the job until it has had `count` rounds, and returns what its last rank saw."""
    for round_ in range(1, count):
        user.ranks(round_, ranks)
        user("restart", "job")
    user.ranks(count, ranks)
    return [(event["value"], event["warm"]) for event in user.events("saw", rank=ranks - 1)]


@pytest.mark.parametrize(
    "command",
    [
        ["python", "observer.py"],
        ["python", "-O", "-m", "observer"],
        [None, "./observer.py"],
    ],
    ids=["script", "module", "oldest-python"],
)
def test_warm_and_cold_ranks_see_the_same(user, install, command):
    command = [command[0] or interpreters.python(), *command[1:]]
    install("peft", EAGER)
    shutil.copy(SCRIPTS / "observer.py", user.folder)
    user.write("own.py", "VERSION = 'first'")
    shared = {"processes": 2, "command": [*command, "a b", ""], "policy": {"backoffLimit": 2}}
    user.apply(manifest("warm", **shared), manifest("cold", **shared, spec={"warmStart": False}))
    secrets = []
    for round_ in (1, 2, 3):  # two must agree on the variable that the script sets
        warm, cold = (user.ranks(round_, 2, name) for name in ("warm", "cold"))
        for event in warm + cold:
            secrets += event["secrets"]
            for name in PER_JOB:
                del event["seen"]["env"][name]
            lent = event["seen"]["env"]["PYTHONPATH"].rpartition(":")[2]  # each replica's own
            event["seen"] = json.loads(
                json.dumps(event["seen"]).replace(os.path.dirname(lent), "LENT")
            )
        assert [event["seen"] for event in warm] == [event["seen"] for event in cold]
        assert warm[1]["seen"]["eager"] == ["1", "rank 1", "1"]
        assert warm[1]["seen"]["own"] == "first"
        user.write("own.py", "VERSION = 'edited again'")
        for name in ("warm", "cold"):
            user.write(f"go-{name}-{round_}", "")
    assert all(event["imported_in"] != event["pid"] for event in warm)
    assert all(event["imported_in"] == event["pid"] for event in cold)
    assert len(set(secrets)) == len(secrets)
    for name in ("warm", "cold"):
        assert user.reaches("Failed", name)["exitCode"] == 17
        assert len(user.events("atexit", job=name, rank=0)) == 3


@pytest.mark.parametrize(
    "source",
    [
        "raise KeyError('k')",
        "raise KeyboardInterrupt",
        "exit('text')",
        "def f(:",
        "import absent",
        None,
    ],
)
def test_warm_and_cold_ranks_die_the_same(user, source):
    if source:
        user.write(
            "die.py", f"import json\nkept = open('unflushed', 'a')\nkept.write('x')\n{source}\n"
        )
    shared = {"command": ["python", "die.py"], "restartPolicy": "Never"}
    user.apply(manifest("warm", **shared), manifest("cold", **shared, spec={"warmStart": False}))
    warm, cold = (user.reaches("Failed", name) for name in ("warm", "cold"))
    assert (warm["exitCode"], warm["message"]) == (cold["exitCode"], cold["message"])
    said = [user("logs", name).stdout.replace("[rank 0] ", "") for name in ("warm", "cold")]
    assert said[0] == said[1] if source else said[0].partition(":")[2] == said[1].partition(":")[2]
    if source and ":" not in source:
        assert (user.folder / "unflushed").read_text() == "xx"


def test_the_scripts_leading_imports_are_warm_from_the_first_round(user, install):
    install("timm", "VALUE = os.environ.get('ABOVE'); print('importing lib')")
    user.write("helpers/__init__.py", "from . import inner")
    user.write("helpers/inner.py", "import os\nos.environ['ABOVE'] = 'set'")
    user.apply(manifest(command=script(user, "import helpers\nimport timm as lib")))
    assert rounds(user, 2) == [("set", True), ("set", True)]
    assert user("logs", "job").stdout == "[rank 0] importing lib\n"


def test_late_imports_are_learned_and_passed_on_to_new_replicas(user, install):
    install("timm", "VALUE = 1")
    user.apply(manifest(command=script(user, "lib = __import__('t' + 'imm')"), maxReplicas=2))
    assert rounds(user, 2) == [(1, False), (1, True)]
    user("scale", "job", "--replicas", 2)
    user.ranks(3, 2)
    assert user.events("saw", rank=1)[0]["warm"]


def test_a_library_that_read_its_rank_is_imported_again_when_ranks_are_renumbered(user, install):
    install("timm", "VALUE = [os.environ['RANK'], os.environ['WORLD_SIZE']]")
    user.write("open", "")
    gate = {"name": "gate", "command": ["sh", "-c", "until [ -e open ]; do sleep 0.05; done"]}
    template = {"spec": {"initContainers": [gate]}}
    user.apply(
        manifest(
            command=script(user, "import timm as lib"), replicas=2, minReplicas=1, template=template
        )
    )
    first = user.ranks(1, 2)[0]
    (user.folder / "open").unlink()
    os.kill(first["supervisor"], signal.SIGKILL)
    assert user.ranks(2, 1)[0]["env"]["PACELINE_INDEX"] == "1"
    assert user.events("saw", round=2)[0]["value"] == ["0", "1"]


@pytest.mark.parametrize(
    ("library", "imports"),
    [
        ("VALUE = os.environ['PACELINE_ROUND']", "import timm as lib"),
        ("COPY = dict(os.environ); VALUE = COPY['PACELINE_ROUND']", "import timm as lib"),
        (
            "VALUE = os.environ['X']",
            "os.environ['X'] = os.environ['PACELINE_ROUND']\nimport timm as lib",
        ),
        ("import own; VALUE = own.read()", "import timm as lib"),
    ],
    ids=["by-name", "copied", "set-by-the-script", "through-the-users-code"],
)
def test_no_library_keeps_a_value_that_changes_with_every_round(user, install, library, imports):
    install("timm", library)
    user.write("own.py", "import os\ndef read(): return os.environ['PACELINE_ROUND']")
    user.apply(manifest(command=script(user, imports)))
    assert rounds(user, 4) == [(value, False) for value in "1234"]
    said = user("logs", "job").stdout
    assert "starting again without" not in said
    assert said.count("timm is imported again in every round") == ("'X'" not in imports)


def test_a_variable_that_native_code_reads_at_load_is_not_kept_either(user, install):
    """OpenBLAS reads its thread count from C, where no Python hook sees it."""
    install("timm", "import numpy")
    imports = "os.environ['OPENBLAS_NUM_THREADS'] = str(int(os.environ['PACELINE_ROUND']) // 2 + 1)"
    imports += "\nimport timm as lib"
    value = "__import__('threadpoolctl').threadpool_info()[0]['num_threads']"
    user.apply(manifest(command=script(user, imports, value)))
    cores = len(os.sched_getaffinity(0))
    assert rounds(user, 3) == [(1, False), (min(2, cores), False), (min(2, cores), False)]
    assert "starting again without" not in user("logs", "job").stdout


def test_a_rank_that_is_already_connected_starts_over_with_its_group_at_no_cost(user, install):
    install("timm", "VALUE = os.environ['X']")
    imports = "import socket\nheld = socket.socket()\n"
    imports += "os.environ['X'] = open('x').read()\nimport timm as lib"
    user.write("x", "old")
    user.apply(manifest(command=script(user, imports), restartPolicy="Never"))
    assert rounds(user, 3) == [("old", False), ("old", False), ("old", True)]
    user.write("x", "new")
    user("restart", "job")
    user.ranks(5, 1)
    assert [event["value"] for event in user.events("saw")][3:] == ["new"]
    assert user.status()["incident"]["reason"] == "WarmStartDiscarded"


def test_code_that_now_shadows_a_library_wins(user, install):
    install("timm", "VALUE = 'installed'")
    user.apply(manifest(command=script(user, "import timm as lib")))
    user.ranks(1, 1)
    user.write("timm.py", "import os\nPID, VALUE = str(os.getpid()), 'mine'")
    assert rounds(user, 2) == [("installed", True), ("mine", False)]


def test_installing_a_package_renews_the_warm_parent(user, install):
    install("timm", "try:\n    import extra as VALUE\nexcept ImportError:\n    VALUE = None")
    user.apply(manifest(command=script(user, "import timm as lib", "bool(lib.VALUE)")))
    user.ranks(1, 1)
    install("extra", "")
    assert rounds(user, 2) == [(False, True), (True, True)]


def test_after_a_library_is_edited_in_place_old_and_new_replicas_run_the_new_code(user, install):
    install("timm", "from helper import VALUE")
    install("helper", "VALUE = 'old'")
    user.apply(manifest(command=script(user, "import timm as lib"), maxReplicas=2))
    assert rounds(user, 2) == [("old", True)] * 2
    install("helper", "VALUE = 'the new one'")
    user("scale", "job", "--replicas", 2)
    user.ranks(3, 2)
    assert [(e["value"], e["warm"]) for e in user.events("saw", round=3)] == [
        ("the new one", True)
    ] * 2


def test_a_library_that_is_edited_while_a_slow_rank_stops_is_new_in_the_next_round(user, install):
    install("timm", "VALUE = 'old'")
    *command, first = script(user, "import timm as lib")
    user.apply(manifest(command=[*command, f"on_term(lambda: None); {first}"]))
    (rank,) = user.ranks(1, 1)
    until(lambda: user.events("saw"))
    user("restart", "job")
    until(lambda: user.events("term"))
    install("timm", "VALUE = 'the new one'")
    user.tell(rank, "time.sleep(0.2); sys.exit()")  # for longer than a check of the files holds
    until(lambda: len(user.events("saw")) == 2)
    assert [(e["value"], e["warm"]) for e in user.events("saw")][1] == ("the new one", True)


def test_a_library_that_is_no_framework_is_imported_by_each_rank(user, install):
    install("timm", "")
    install("ourlab", "import timm\nVALUE = timm.PID != str(os.getpid())")
    user.apply(manifest(command=script(user, "import ourlab as lib")))
    assert [warm for _, warm in rounds(user, 2)] == [False, False]
    assert user.events("saw", round=2)[0]["value"]  # the framework that it imports is warm


def test_a_framework_that_runs_a_command_while_it_is_imported_stays_warm(user, install):
    install("timm", "import subprocess\nVALUE = subprocess.getoutput('env true')")
    user.apply(manifest(command=script(user, "import timm as lib")))
    assert rounds(user, 2) == [("", True), ("", True)]


def test_a_credential_that_the_script_sets_is_taught_to_nobody():
    plan = PreloadPlan()
    for module, given in [("numpy", {}), ("torch", {"HF_TOKEN": "hf_" + "x1" * 17}), ("jax", {})]:
        plan.learn({"module": module, "given": given}, doubtful=False)
    assert len(plan.steps) == 3
    assert plan.shareable_steps() == [{"module": "numpy", "given": {}}]


@pytest.mark.slow
def test_generated_scripts_and_libraries_see_the_same_warm_as_cold():
    command = [sys.executable, ROOT / "tests/warm_cold/compare.py", "0", "12"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    totals = json.loads(done.stdout)
    assert totals["warm"] > totals["rounds"] / 3
    assert totals["discarded"] < totals["rounds"] / 25


def test_a_submodule_loaded_ahead_of_time_is_checked_too(user, install):
    install("timm/__init__", "")
    install("timm/sub", "VALUE = os.environ['X']")
    imports = (
        "import timm as lib\nos.environ['X'] = os.environ['PACELINE_ROUND']\nfrom timm import sub"
    )
    user.apply(manifest(command=script(user, imports, "sub.VALUE")))
    assert [value for value, _ in rounds(user, 3)] == ["1", "2", "3"]


def test_where_forking_is_unsafe_a_standby_keeps_the_librarys_threads(user, install):
    install(
        "timm",
        "import threading, time\n"
        "thread = threading.Thread(target=time.sleep, args=[600], daemon=True)\n"
        "thread.start()\nopen('imports', 'a').write('x')",
    )
    user.apply(manifest(command=script(user, "import timm as lib", "lib.thread.is_alive()")))
    user.ranks(1, 1)
    until(lambda: (user.folder / "imports").read_text() == "xx")  # for round 2, during round 1
    assert [alive for alive, _ in rounds(user, 2)] == [True, True]
    assert (
        user("logs", "job").stdout.count("standby process, not a fork: an import started a thread")
        == 1
    )


def test_where_nothing_works_ranks_start_cold_and_say_why_once(user, install):
    install("timm", "VALUE = 1\nif 'boot.py' in open('/proc/self/cmdline').read(): os._exit(9)")
    user.apply(manifest(command=script(user, "import timm as lib")))
    assert rounds(user, 2) == [(1, False), (1, False)]
    assert (
        user("logs", "job").stdout.count("ranks start cold: the warm parent has crashed repeatedly")
        == 1
    )


def test_a_killed_warm_parent_is_replaced_and_disturbs_no_rank(user, install):
    install("timm", "VALUE = 1")
    user.apply(manifest(command=script(user, "import timm as lib")))
    (rank,) = user.ranks(1, 1)
    for process in psutil.Process(rank["supervisor"]).children():
        if process.pid != rank["pid"]:
            process.kill()
    assert rounds(user, 2) == [(1, True), (1, True)]
    assert user.status()["counts"]["failures"] == 0


@pytest.mark.parametrize(("file", "module"), [("timm/__main__", "timm"), ("timm/run", "timm.run")])
def test_an_installed_program_with_no_main_guard_runs_once(user, install, file, module):
    install("timm/__init__", "")
    install(file, "open('runs', 'a').write('x')")
    user.run(manifest(command=["python", "-m", module]))
    assert (user.folder / "runs").read_text() == "x"


def test_a_script_may_have_its_own_module_of_a_standard_name(user):
    user.write("json.py", "MINE = True")
    user.write("main.py", "import json; print(json.MINE)")
    assert user("run", "main.py").stdout == "[rank 0] True\n"


@pytest.mark.parametrize(
    ("module", "seed", "draw"),
    [
        ("random", "seed", "random()"),
        ("numpy.random", "seed", "random()"),
        ("torch", "manual_seed", "rand(1).item()"),
    ],
)
def test_an_import_that_draws_after_the_scripts_seed_draws_in_every_round(
    user, install, module, seed, draw
):
    install("timm", f"import {module}\n{module}.{draw}")
    imports = f"import {module}\n{module}.{seed}(0)\nimport timm as lib"
    user.apply(manifest(command=script(user, imports, f"{module}.{draw}")))
    first, *later = rounds(user, 3)
    assert later == [first, first]
    assert user("logs", "job").stdout.count("timm is imported again in every round") == 1


@pytest.mark.parametrize(
    ("module", "own", "theirs", "value"),
    [
        ("random", "seed(0)", "random()", "random()"),
        ("logging", "basicConfig(level=7)", "root.setLevel(9)", "root.level"),
    ],
)
def test_shared_state_is_watched_when_python_itself_has_loaded_it(
    user, install, module, own, theirs, value
):
    install("sitecustomize", f"import {module}")
    install("timm", f"import {module}\n{module}.{theirs}")
    imports = f"import {module}\n{module}.{own}\nimport timm as lib"
    user.apply(manifest(command=script(user, imports, f"{module}.{value}")))
    first, *later = rounds(user, 3)
    assert later == [first, first]
    assert user("logs", "job").stdout.count("timm is imported again in every round") == 1


def test_a_seed_that_python_sets_at_its_start_holds(user, install):
    install("sitecustomize", "import random\nrandom.seed(3)")
    install("timm", "import random")
    user.apply(manifest(command=script(user, "import timm as lib", "lib.random.random()")))
    assert [value for value, _ in rounds(user, 2)] == [random.Random(3).random()] * 2


@pytest.mark.parametrize(("own", "level"), [("logging.basicConfig(level=7)", 7), ("", 9)])
def test_whoever_configures_logging_first_wins_in_every_round(user, install, own, level):
    install("timm", "import logging\nlogging.basicConfig(level=9)")
    imports = f"import logging\nbefore = logging.root.level\n{own}\nimport timm as lib"
    user.apply(manifest(command=script(user, imports, "[before, logging.root.level]")))
    seen = rounds(user, 4)
    assert [value for value, _ in seen] == [[30, level]] * 4
    assert seen[-1][1] == (not own)


def test_a_folder_and_an_archive_run_as_they_do_under_python(user):
    user.write("app/__main__.py", "print('hello')")
    zipapp.create_archive(user.folder / "app")
    for target in ("app", "app.pyz"):
        assert user("run", target).stdout == "[rank 0] hello\n"


def test_a_file_that_a_preloaded_import_has_read_is_read_again_once_it_has_changed(user, install):
    install("timm", "VALUE = open('settings.txt').read()")
    user.write("settings.txt", "first")
    user.apply(manifest(command=script(user, "import timm as lib")))
    user.ranks(1, 1)
    user.write("settings.txt", "second")
    user("restart", "job")
    until(lambda: len(user.events("saw")) == 2)
    assert [event["value"] for event in user.events("saw")] == ["first", "second"]


def test_code_that_the_job_writes_with_an_old_pathlib_is_what_it_imports(user, tmp_path_factory):
    venv = tmp_path_factory.mktemp("venv")
    subprocess.run([interpreters.python(), "-m", "venv", "--without-pip", venv], check=True)
    (next(venv.glob("lib/*/site-packages")) / "early.pth").write_text("import pathlib")
    user.write("made.py", "VALUE = 'old'")
    user.write("draft", "open('result', 'w').write('new')")
    user.write("train.py", "import pathlib; pathlib.Path('draft').replace('made.py'); import made")
    user.run(manifest(command=[str(venv / "bin/python"), "train.py"]))
    assert (user.folder / "result").read_text() == "new"
