"""`import paceline.train`, in interpreters with and without a Paceline of their own."""

from harness import manifest

LOOKS = """
import importlib.util, os, paceline.train.supervisor_client
print("sees", sorted(os.listdir(paceline.__path__[0])), os.environ["PYTHONPATH"].split(":")[1])
print("finds", [importlib.util.find_spec(name) for name in ("paceline.supervisor", "pydantic")])
"""
# -S hides the packages of our own environment, and -I would hide PYTHONPATH too.
LINE = """python -S looks.py
mkdir own own/paceline && echo 'print("is their own")' > own/paceline/__init__.py
PYTHONPATH=$PYTHONPATH:own python -S -c 'import paceline'
"""


def test_a_job_is_lent_the_train_package_alone_and_its_own_paceline_wins(user):
    user.write("looks.py", LOOKS)
    job = manifest(framework="generic", command=["sh", "-ec", LINE], env={"PYTHONPATH": "theirs"})
    printed = user.run(job).stdout
    assert "sees ['train'] theirs" in printed
    assert "finds [None, None]" in printed
    assert "is their own" in printed
