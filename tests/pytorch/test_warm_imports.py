"""What scripts and libraries do around the import of the real frameworks, warm and cold."""

import _ctypes
import json
import re
import shutil

from harness import manifest

SEEDS = """
import random, numpy, torch
random.seed(42); numpy.random.seed(42); torch.manual_seed(42)
"""
# It must set no seed, which alone would keep it from being preloaded.
LIBRARY = """
import os, uuid, numpy, torch
TABLE = torch.tensor([0.1])
SETTINGS = open("lib.cfg").read() if os.path.exists("lib.cfg") else "defaults"
ID, GENERATOR = uuid.uuid4().hex, numpy.random.default_rng()
"""
SCRIPT = """
import gc, json, os, random, time
import numpy, torch, peft
drawn = [random.random(), numpy.random.random(), torch.rand(1).item()]
import seedlab
drawn += [random.random(), numpy.random.random(), torch.rand(1).item()]
ledger = open(os.environ["PACELINE_JOB"] + ".ledger", "a", buffering=1)
events = os.path.abspath("events")
print(os.environ["PACELINE_ROUND"], file=ledger)
random.seed(1)
import rich.console  # which draws from the generator of random
drawn.append(random.random())
torch.set_default_dtype(torch.float64)
os.chdir("exp")
seen, new = [drawn], []
def look_at(lib):
    seen.extend([str(lib.TABLE.dtype), lib.SETTINGS, torch.nn.Linear(2, 1).weight.tolist()])
    seen.extend([random.sample(range(100), 3), numpy.random.permutation(100)[:3].tolist()])
    new.extend([lib.ID, lib.GENERATOR.random()])
import timm
look_at(timm)
import ourlab
look_at(ourlab)
young = set(map(id, gc.get_objects()))  # a warm parent freezes what it has imported
event = dict(
    kind="start", job=os.environ["PACELINE_JOB"], round=int(os.environ["PACELINE_ROUND"]), rank=0,
    seen=seen, new=new, warm=id(torch.nn.Linear) not in young,
)
with open(events, "a") as file:
    file.write(json.dumps(event) + "\\n")
time.sleep(600)
"""


def test_a_librarys_seed_and_the_scripts_settings_hold_in_every_round(user):
    user.env["PYTHONPATH"] = str(user.folder / "site-packages")
    # peft and timm are names of known frameworks, which may be preloaded.
    sources = {"peft": SEEDS, "seedlab": SEEDS, "timm": LIBRARY, "ourlab": LIBRARY}
    for library, source in sources.items():
        user.write(f"site-packages/{library}.py", source)
    user.write("exp/lib.cfg", "from exp")
    user.write("train.py", SCRIPT)
    command = ["python", "train.py"]
    user.apply(
        manifest(command=command), manifest("cold", command=command, spec={"warmStart": False})
    )
    (cold,) = user.ranks(1, 1, "cold")
    assert cold["seen"][1:3] == ["torch.float64", "from exp"]
    new = []
    for round_ in (1, 2, 3):
        if round_ > 1:
            user("restart", "job")
        (warm,) = user.ranks(round_, 1)
        assert warm["seen"] == cold["seen"]
        assert warm["warm"]
        new += map(json.dumps, warm["new"])
    assert len(set(new)) == 12
    assert (user.folder / "job.ledger").read_text().split() == ["1", "2", "3"]


PROBES = """
import os, subprocess, sys, torch
torch.has_mps  # which warns, while a submodule of torch is still hidden
import torch._appdirs
from torch._inductor import cpu_vec_isa
import torch.fx.traceback
torch.fx.traceback.current_meta = {}  # as the compiler does
import torch._inductor.hooks
round_, started, popen = int(os.environ["PACELINE_ROUND"]), [], subprocess.Popen.__init__
subprocess.Popen.__init__ = lambda *a, **k: started.append(1) or popen(*a, **k)
if round_ == 3:
    open("test.so", "w").close()
loads = cpu_vec_isa.VecISA()._probe_load(os.path.abspath("test.so"))
print("probe", loads, len(started))
sys.exit(round_ < 4)
"""


def test_the_compilers_probe_is_repeated_only_if_its_answer_may_differ(user):
    shutil.copy(_ctypes.__file__, user.folder / "test.so")
    user.write("train.py", PROBES)
    done = user("run", "--max-restarts", 3, "train.py")
    assert re.findall("probe (.*)", done.stdout) == ["True 1", "True 0", "False 1", "False 1"]
    assert "imported again" not in done.stdout + done.stderr
    assert re.findall(r"(\w+\.py):\d+: UserWarning: 'has_mps", done.stderr) == ["train.py"] * 4
