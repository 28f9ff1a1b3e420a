"""What scripts and libraries do around the import of the real frameworks, warm and cold."""

import json

import pytest

from harness import manifest

LIBRARY = """
import os, random, uuid, numpy, torch
random.seed(42); numpy.random.seed(42); torch.manual_seed(42)
TABLE = torch.tensor([0.1])
SETTINGS = open("lib.cfg").read() if os.path.exists("lib.cfg") else "defaults"
ID, GENERATOR = uuid.uuid4().hex, numpy.random.default_rng()
"""
SCRIPT = """
import gc, json, os, random, time
import numpy, torch
ledger = open(os.environ["PACELINE_JOB"] + ".ledger", "a", buffering=1)
events = os.path.abspath("events")
print(os.environ["PACELINE_ROUND"], file=ledger)
random.seed(1)
import rich.console  # which draws from the generator of random
before = random.random()
torch.set_default_dtype(torch.float64)
os.chdir("exp")
import {library} as lib
model = torch.nn.Linear(2, 1)
seen = [before, str(lib.TABLE.dtype), lib.SETTINGS, model.weight.tolist()]
seen += [random.sample(range(100), 3), numpy.random.permutation(100)[:3].tolist()]
young = set(map(id, gc.get_objects()))  # a warm parent freezes what it has imported
event = dict(
    kind="start", job=os.environ["PACELINE_JOB"], round=int(os.environ["PACELINE_ROUND"]), rank=0,
    seen=seen, new=[lib.ID, lib.GENERATOR.random()], warm=id(torch.nn.Linear) not in young,
)
with open(events, "a") as file:
    file.write(json.dumps(event) + "\\n")
time.sleep(600)
"""


@pytest.mark.parametrize("library", ["ourlab", "timm"], ids=["unknown", "named-as-a-framework"])
def test_a_librarys_seed_and_the_scripts_settings_hold_in_every_round(user, library):
    user.env["PYTHONPATH"] = str(user.folder / "site-packages")
    user.write(f"site-packages/{library}.py", LIBRARY)
    user.write("exp/lib.cfg", "from exp")
    user.write("train.py", SCRIPT.format(library=library))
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
    assert len(set(new)) == 6
    assert (user.folder / "job.ledger").read_text().split() == ["1", "2", "3"]
