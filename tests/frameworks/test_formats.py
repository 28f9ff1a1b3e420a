"""A job in each foreign format trains to its end, with its real framework.

et-operator's does in test_horovod.py, Flyte's in test_flyte.py, and EDL's in test_edl.py.
"""

import json
import re
import shutil

import pytest
import yaml

from example_jobs import TRUTH
from harness import ROOT


def output_of(user, manifest, script, environment=None):
    if environment:
        user.use(environment)
    shutil.copy(ROOT / "examples" / script, user.folder)
    return user.run(yaml.safe_load((ROOT / "examples/formats" / manifest).read_text())).stdout


@pytest.mark.once("local")
def test_kubeflows_pytorch_job(user):
    output = output_of(user, "pytorchjob.yaml", "digits/train.py")
    assert float(re.search(r"accuracy on held-out digits: (\S+)", output)[1]) > 0.8
    steps = (user.folder / "out/steps.log").read_text().splitlines()
    assert {tuple(line.split()[2:4]) for line in steps} == {("0", "2"), ("1", "2")}


@pytest.mark.long
@pytest.mark.once("local")
def test_aimasters_tf_job(user):
    output = output_of(user, "aimaster.yaml", "tensorflow/train.py", "tensorflow")
    learned = [json.loads(each) for each in re.findall(r"learned (\[.*\])", output)]
    assert learned and learned == [pytest.approx(TRUTH, abs=1e-2)] * len(learned)
