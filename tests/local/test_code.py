"""A job runs the Python code that it was submitted with, until it is restarted."""

import compileall
import json
import os
import py_compile
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import paceline
from harness import BIN, manifest, stop_controller, until

# Each value comes by another way. Every file that has one says OLD, and an edit makes that NEW.
TRAIN = """
import importlib.util, inspect, json, multiprocessing, os, subprocess, sys, time, traceback
sys.path.append(os.path.join(os.path.dirname(__file__), "../tools"))
import helper, package.part, on_path, tool, spaced.inner
VALUE = "OLD"

def in_child(queue):
    import of_child
    queue.put([VALUE, of_child.VALUE])

def fail():
    raise ValueError("OLD")

def main():
    name, round_ = os.environ["PACELINE_JOB"], os.environ["PACELINE_ROUND"]
    seen = {"script": VALUE, "helper": helper.VALUE, "part": package.part.VALUE}
    seen |= {"on_path": on_path.VALUE, "tool": tool.VALUE, "spaced": spaced.inner.VALUE}
    seen["plugins"] = "OLD" if package.PLUGINS == ["part", "plugin"] else "NEW"
    open(f"began-{name}-{round_}", "w").write(str(os.getpid()))
    while not os.path.exists("go"):
        time.sleep(0.02)
    import late, colorsys
    seen["late"], seen["shadowed"] = late.VALUE, getattr(colorsys, "VALUE", "OLD")
    exec(open("settings.py").read(), settings := {})
    seen["executed"] = settings["VALUE"]
    spec = importlib.util.spec_from_file_location("any", "settings.py")
    spec.loader.exec_module(loaded := importlib.util.module_from_spec(spec))
    seen["by_path"] = loaded.VALUE
    os.environ["PYTHONPATH"] = "lib"
    context = multiprocessing.get_context("spawn")
    context.Process(target=in_child, args=[queue := context.Queue()]).start()
    seen["spawned"], seen["spawned_import"] = queue.get()
    seen["subprocess"] = subprocess.check_output([sys.executable, "other.py"], text=True).strip()
    seen["source"] = inspect.getsource(fail).split('"')[1]
    try:
        fail()
    except ValueError:
        seen["traceback"] = traceback.format_exc().split('"')[-2]
    seen["customized"] = sys.modules["sitecustomize"].VALUE
    places = [__file__, sys.argv[0], os.getcwd(), sys.path[0], helper.__file__]
    with open(f"draft-{name}", "w") as file:
        json.dump([seen, places], file)
    os.rename(f"draft-{name}", f"seen-{name}-{round_}")
    time.sleep(600)

if __name__ == "__main__":
    main()
"""
PLUGINS = """
import os
PLUGINS = sorted(n[:-3] for n in os.listdir(__path__[0]) if n[0] != "_")
"""
MODULES = [
    "app/helper", "app/late", "app/of_child", "app/package/part", "app/package/plugin",
    "app/spaced/inner", "tools/tool", "lib/on_path", "lib/sitecustomize", "settings",
]  # fmt: skip
KEPT = "the job runs the code that it was submitted with. Run `paceline restart`"


def write_project(user, value):
    user.write("app/train.py", TRAIN.replace('VALUE = "OLD"', f'VALUE = "{value}"').replace(
        'Error("OLD")', f'Error("{value}")'
    ))  # fmt: skip
    user.write("app/package/__init__.py", PLUGINS)
    user.write("other.py", f"print('{value}')")
    for module in MODULES:
        user.write(f"{module}.py", f"VALUE = '{value}'")
    if value == "NEW":
        user.write("app/colorsys.py", "VALUE = 'NEW'")
        (user.folder / "app/package/plugin.py").rename(user.folder / "app/package/renamed.py")
    # Python takes such bytecode without a look at the source.
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    compileall.compile_dir(user.folder / "app", quiet=1, force=True, invalidation_mode=unchecked)


def appears(user, file, name="job"):
    path = user.folder / file
    until(
        lambda: (path.exists() and path.read_text()) or user.status(name)["phase"] == "Failed",
        lambda: user("logs", name).stdout,
    )
    assert path.exists(), user("logs", name).stdout
    return path.read_text()


def seen(user, name, round_):
    values, places = json.loads(appears(user, f"seen-{name}-{round_}", name))
    return values, places


def test_edits_reach_a_job_only_through_restart(user):
    write_project(user, "OLD")
    user.env["PYTHONPATH"] = str(user.folder / "lib")
    script, retries = ["python", "app/train.py"], {"backoffLimit": 3}
    jobs = {
        "warm": {"command": script},
        "cold": {"command": script, "spec": {"warmStart": False}},
        "launched": {"command": ["sh", "-c", "torchrun app/train.py"]},
        "shell": {"command": ["sh", "-c", "export PYTHONPATH=$PWD/lib; python app/train.py; true"]},
    }
    user.apply(*(manifest(name, policy=retries, **job) for name, job in jobs.items()))
    for name in jobs:
        appears(user, f"began-{name}-1", name)
    write_project(user, "NEW")
    user.write("go", "")
    first = {name: seen(user, name, 1) for name in jobs}
    for values, places in first.values():
        assert values == dict.fromkeys(values, "OLD")
        train, app = str(user.folder / "app/train.py"), str(user.folder / "app")
        assert places == [train, "app/train.py", str(user.folder), app, f"{app}/helper.py"]

    for name in jobs:
        user("suspend", name)
    for folder in ("app", "tools"):
        shutil.rmtree(user.folder / folder)
    for name in jobs:
        user.reaches("Suspended", name)
        user("resume", name)
    for name in jobs:
        assert seen(user, name, 2) == first[name]
        assert KEPT in user("logs", name).stdout
    assert "time.sleep(600)" in user("stacks", "cold").stdout

    write_project(user, "NEW")
    for name in jobs:
        user("restart", name)
    for name in jobs:
        values, places = seen(user, name, 3)
        assert (values, places) == (dict.fromkeys(values, "NEW"), first[name][1])


SAYS = """
import os, sys, time, shared
open(f"{os.environ['PACELINE_ROUND']}-{os.environ['RANK']}", "w").write(f"{VALUE} {shared.VALUE}")
time.sleep(600)
"""


def test_a_later_replica_and_a_later_controller_have_the_code_of_an_editable_install(
    owner, tmp_path_factory
):
    user, venv = owner, tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": venv}))
    (packages / "project.pth").write_text(str(source := tmp_path_factory.mktemp("source")))

    def write(value):
        (source / "project").mkdir(parents=True, exist_ok=True)
        (source / "project/__main__.py").write_text(f"VALUE = '{value}'{SAYS}")
        (source / "shared.py").write_text(f"VALUE = '{value}'")

    write("OLD")
    job = manifest(command=[str(venv / "bin/python"), "-m", "project"], maxReplicas=2)
    user.apply(job)
    assert appears(user, "1-0") == "OLD OLD"
    write("NEW")
    stop_controller(user.home)
    user.apply(job)
    user("scale", "job", "--replicas", 2)
    assert [appears(user, f"2-{rank}") for rank in (0, 1)] == ["OLD OLD"] * 2
    user("restart", "job")
    assert [appears(user, f"3-{rank}") for rank in (0, 1)] == ["NEW NEW"] * 2


WRITER = """
import importlib, os, pathlib, shutil, subprocess, sys, by_shell, by_sed, made_by_shell, edited
pathlib.Path("rewritten.py").write_text("VALUE = 'JOB'")
pathlib.Path("made.py").write_text("VALUE = 'JOB'")
os.mkdir("draft")
shutil.copy("made.py", "draft/__init__.py")
os.rename("draft", "moved")
subprocess.run(["cp", "made.py", "by_child.py"], check=True)
os.system("cat made.py > by_system.py")
os.remove("removed.py")
importlib.invalidate_caches()
import rewritten, made, moved, by_child, by_system
modules = [by_shell, by_sed, made_by_shell, rewritten, made, moved, by_child, by_system]
print("got", *(each.VALUE for each in modules), edited.VALUE, importlib.util.find_spec("removed"))
"""
WRAPPER = """
echo "VALUE = 'JOB'" > by_shell.py
sed -i s/OLD/JOB/ by_sed.py
cp by_shell.py made_by_shell.py
echo yes > waiting
until [ -e go ]; do sleep 0.02; done
python train.py
"""


def test_what_the_job_itself_writes_is_what_it_imports(user):
    for name in ("by_shell", "by_sed", "rewritten", "by_child", "by_system", "removed", "edited"):
        user.write(f"{name}.py", "VALUE = 'OLD'")
    user.write("train.py", "import importlib.util" + WRITER)
    user.write("run.sh", WRAPPER)
    user.apply(manifest(command=["sh", "run.sh"]))
    appears(user, "waiting")
    user.write("edited.py", "VALUE = 'NEW'")
    user.write("train.py", "print('got nothing')")
    user.write("go", "")
    user.reaches("Succeeded")
    assert f"got {'JOB ' * 8}OLD None" in user("logs", "job").stdout


def test_a_waiting_job_keeps_its_script_and_links_and_shows_the_line_that_failed(user, monkeypatch):
    for version in ("one", "two"):
        user.write(f"{version}/part.py", f"def fail():\n    raise ValueError('{version}')")
        user.write(f"{version}/train.py", f"import part\npart.fail()  # of {version}")
    (link := user.folder / "latest").symlink_to("one")
    monkeypatch.chdir(user.folder)
    monkeypatch.setattr(os, "environ", user.env)
    client = paceline.Client(context="", namespace=user.namespace)
    for name, warm in (("warm", True), ("cold", False)):
        policy, spec = {"suspend": True, "backoffLimit": 0}, {"warmStart": warm}
        command = ["python", "latest/train.py"]
        client.submit(manifest(name, command=command, policy=policy, spec=spec))
    link.unlink()
    link.symlink_to("two")
    user.write("one/part.py", "\n\n\ndef fail(): pass")
    for name in ("warm", "cold"):
        user("resume", name)
        assert user.reaches("Failed", name)["exitCode"] == 1
        said = user("logs", name).stdout
        assert "part.fail()  # of one" in said
        assert "raise ValueError('one')" in said
        assert "pinned" not in said


def test_a_job_that_cannot_get_its_code_stops_and_says_why(user):
    command, policy = ["sh", "-c", "python -I near.py"], {"suspend": True, "backoffLimit": 0}
    user.write("near.py", "open('result', 'w').write('OLD')")
    user.apply(manifest("same", command=command), manifest(command=command, policy=policy))
    user.reaches("Succeeded", "same")
    user.write("near.py", "open('result', 'w').write('NEW')")
    user("resume", "job")
    user.reaches("Failed")
    assert (user.folder / "result").read_text() == "OLD"
    assert "cannot give the earlier code to `python -I`" in user("why", "job").stdout


LATECOMERS = """
import os, sys, time
sys.path.append(os.environ["CACHE"])
import generated, package.added, results, fetched, colorsys
values = [each.VALUE for each in (generated, package.added, results, fetched)]
values.append(getattr(colorsys, "VALUE", "FIRST"))
open("got-" + os.environ["PACELINE_ROUND"], "w").write(" ".join(values))
time.sleep(600)
"""


def test_a_file_that_comes_after_the_submission_is_imported_and_then_kept(user, tmp_path_factory):
    user.env["CACHE"] = str(far := tmp_path_factory.mktemp("far"))
    user.write("train.py", LATECOMERS)
    user.write("package/__init__.py", "")
    user.write("results/rows.csv", "")
    user.apply(manifest(command=["python", "train.py"], policy={"suspend": True}))
    user.write("colorsys.py", "VALUE = 'it hides a module'")
    near = [user.folder / name for name in ("generated.py", "package/added.py", "results.py")]
    for round_, value in enumerate(["FIRST", "SECOND"], 1):
        for file in (*near, far / "fetched.py"):
            file.write_text(f"VALUE = '{value}'")
        user("resume", "job")
        assert appears(user, f"got-{round_}").split() == ["FIRST"] * 5
        user("suspend", "job")
        user.reaches("Suspended")


AUDITED = """
import sys
try:
    sys.audit(1)  # Python looks at the name only if the process has a hook
except TypeError:
    open("hooked", "w")
"""


def test_a_rank_has_no_audit_hook_which_would_slow_it(user):
    user.write("train.py", AUDITED)
    user.run(manifest(command=["python", "train.py"]))
    assert not (user.folder / "hooked").exists()


def test_a_script_from_a_config_map_runs_though_it_is_written_after_the_submission(user):
    data = {"train.py": "open('result', 'w').write('ran')"}
    scripts = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "s"}, "data": data}
    main = {"name": "main", "volumeMounts": [{"name": "s", "mountPath": "/scripts"}]}
    pod = {"containers": [main], "volumes": [{"name": "s", "configMap": {"name": "s"}}]}
    job = manifest(command=["python", "/scripts/train.py"], spec={"warmStart": False})
    job["spec"]["roles"]["worker"]["template"] = {"spec": pod}
    user.run(scripts, job)
    assert (user.folder / "result").read_text() == "ran"


def test_jobs_share_private_copies_of_code_alone_which_go_with_the_last_of_them(owner):
    user = owner

    def copies():
        found = [path for path in user.home.rglob("code/*") if path.is_file()]
        assert all(path.stat().st_mode & 0o077 == 0 for path in found)
        return sorted(text for path in found if (text := path.read_text()).startswith("#"))

    user.write("big.py", "# shared")
    user.write("data/rows.csv", "# data")
    user.write("env/pyvenv.cfg", "")
    user.write("env/bin/tool.py", "# installed")
    for version in ("a", "b"):
        user.write("train.py", f"# {version}")
        job = {"command": [str(BIN / "python"), "train.py"], "policy": {"suspend": True}}
        user.apply(*(manifest(f"{version}{number}", **job) for number in range(2)))
    assert copies() == ["# a", "# b", "# shared"]
    stop_controller(user.home)
    user("delete", "a0")
    assert copies() == ["# a", "# b", "# shared"]
    user("resume", "a1")
    user.reaches("Succeeded", "a1")
    assert copies() == ["# b", "# shared"]
    user.delete_jobs()
    assert not list(user.home.rglob("code/*"))
