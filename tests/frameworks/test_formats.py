"""A job in each foreign format trains to its end, with its real framework.

et-operator's does in test_horovod.py, Flyte's in test_flyte.py, EDL's in test_edl.py, and
AIMaster's in test_tensorflow.py.
"""

import re
import shutil

import pytest
import yaml

from harness import ROOT


@pytest.mark.once("local")
def test_kubeflows_pytorch_job(user):
    shutil.copy(ROOT / "examples/digits/train.py", user.folder)
    job = yaml.safe_load((ROOT / "examples/formats/pytorchjob.yaml").read_text())
    output = user.run(job).stdout
    assert float(re.search(r"accuracy on held-out digits: (\S+)", output)[1]) > 0.8
    steps = (user.folder / "out/steps.log").read_text().splitlines()
    assert {tuple(line.split()[2:4]) for line in steps} == {("0", "2"), ("1", "2")}
