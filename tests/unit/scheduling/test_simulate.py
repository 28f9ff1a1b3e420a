import json
import sys
from xml.etree import ElementTree

import pytest

from paceline.cli.main import main
from paceline.scheduling.model import Settings
from paceline.scheduling.scheduler import schedule

HEAD = "version: 1\nnodes: [{count: 2, resources: {nvidia.com/gpu: 2}}]\n"
JOB = "{name: a, steps: 1000, speeds: {1: 1, 4: 4}, replicas: 4}"
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def simulate(tmp_path, monkeypatch, capsys):
    def run(*args, files=None):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(sys, "argv", ["paceline", "simulate", *args])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.dup2", lambda *_: None)  # after an error, main silences its process
    return run


@pytest.fixture
def passes(monkeypatch):
    """What the scheduler is told: the claims, the site, the settings and the time of each pass."""
    seen = []

    def watched(*args):
        seen.append(args)
        return schedule(*args)

    monkeypatch.setattr("paceline.simulation.replay.schedule", watched)
    return seen


def means(simulate, *args, **more):
    code, out, err = simulate(*args, "-o", "json", **more)
    assert (code, err) == (0, "")
    return json.loads(out)["mean"]


def test_times_are_what_arithmetic_gives(simulate):
    files = {"w.yaml": f"{HEAD}jobs: [{JOB}, {JOB}]"}
    figures = means(simulate, "-f", "w.yaml", "--policy", "fcfs", files=files)["fcfs"]
    # Each starts for 30 s and trains for 250 s, one after the other.
    assert (figures["meanCompletionSeconds"], figures["p99CompletionSeconds"]) == (420, 560)
    assert (figures["meanPendingSeconds"], figures["usePercent"]) == (140, 100)


def test_the_scheduler_is_told_no_more_than_a_controller_would_know(simulate, passes):
    job = "{steps: 10, speeds: {1: 0.01, 4: 0.02}, replicas: 4, minReplicas: 1}"
    files = {"w.yaml": f"{HEAD}resizeSeconds: 5\njobs: [{job}]"}
    means(simulate, "w.yaml", "--policy", "learning", files=files)
    assert all(settings == Settings() for _, _, settings, _ in passes)
    timed = [
        now for claims, *_, now in passes for each in claims if each.progress and each.progress.rate
    ]
    assert min(timed) >= 5 + 2 * 50  # its start, and two steps


def test_a_fault_costs_unsaved_work_and_an_elastic_job_goes_on_without_the_node(simulate):
    events = [
        {"node_id": "x", "event_time": at / 86400, "event_type": kind}
        for at, kind in [(130, "fault_start"), (2000, "fault_end")]
    ]
    job = JOB.replace("replicas", "minReplicas: 1, replicas")
    files = {"w.yaml": f"{HEAD}jobs: [{job}]", "f.json": json.dumps(events)}
    found = means(simulate, "w.yaml", "--faults", "f.json", "--policy", "fcfs,edl", files=files)
    assert found["fcfs"]["meanCompletionSeconds"] >= 2000 + 30 + 250
    assert found["edl"]["meanCompletionSeconds"] == 130 + 30 + 500
    assert found["edl"]["jobFaults"] == 1


def test_a_replica_that_replaces_a_lost_one_is_no_resize(simulate):
    events = [
        {"node_id": "x", "event_time": at / 86400, "event_type": kind}
        for at, kind in [(130, "fault_start"), (140, "fault_end")]
    ]
    files = {"w.yaml": f"{HEAD}jobs: [{JOB}]", "f.json": json.dumps(events)}
    found = means(simulate, "w.yaml", "--faults", "f.json", "--policy", "fcfs", files=files)["fcfs"]
    assert (found["jobFaults"], found["resizes"]) == (1, 0)


def test_of_two_loads_at_one_time_the_later_entry_holds(simulate):
    load = "[{at: 0, pods: 2}, {at: 0, pods: 0}]"
    service = f"service: {{resources: {{nvidia.com/gpu: 1}}, load: {load}}}"
    files = {"w.yaml": f"{HEAD}jobs: [{JOB}]\n{service}"}
    assert means(simulate, "w.yaml", "--policy", "fcfs", files=files)["fcfs"]["finished"] == 1


def test_learning_wins_on_the_shipped_workload_and_the_plot_has_every_policy(simulate, tmp_path):
    found = means(simulate, "--plot", "plot.svg")
    times = {name: figures["meanCompletionSeconds"] for name, figures in found.items()}
    assert times.pop("learning") < 0.9 * min(times.values())
    assert {figures["finished"] for figures in found.values()} == {40}
    lines = list(ElementTree.parse(tmp_path / "plot.svg").iter(f"{SVG}polyline"))
    assert len({line.get("points") for line in lines if line.get("stroke") == "#009e73"}) == 3
    assert len(lines) == 3 * 4


def test_edls_experiments(simulate, passes):
    training = means(simulate, "edl-training", "--policy", "learning,fcfs")
    assert (
        training["learning"]["meanPendingSeconds"] < 0.15 * training["fcfs"]["meanPendingSeconds"]
    )
    assert means(simulate, "edl-service", "--policy", "learning")["learning"]["usePercent"] >= 90
    # The use would be higher still if the service never got its room back.
    short = [now for _, cluster, _, now in passes if cluster.unmanaged_pods]
    assert {now // 100 for now in short} == {6, 7, 8}
    assert max(now % 100 for now in short) <= 30  # the time that a replica takes to stop


def test_a_job_that_can_never_run_is_named_and_names_stay_text(simulate, tmp_path):
    files = {"<w>&.yaml": f"{HEAD}jobs: [{JOB.replace('replicas: 4', 'replicas: 5')}]"}
    code, out, err = simulate("<w>&.yaml", "--plot", "plot.svg", files=files)
    assert (code, out.count("0/1")) == (0, 4)
    assert "a never finishes: it needs 1 GPU for each of 5 replicas" in err
    assert "<w>&.yaml" in ElementTree.parse(tmp_path / "plot.svg").getroot().itertext()


TIMES = "local_bsz,step_time,sync_time"
POLLUX = {
    "p/workloads/w.csv": "name,time,application,num_replicas,batch_size\nj,5,toy,2,64\n",
    "p/models/toy/placements.csv": f"placement,{TIMES}\n2,8,0.5,0.1\n2,16,1.0,0.2\n",
    "p/models/toy/scalability.csv": f"num_nodes,num_replicas,{TIMES}\n6,6,8,3,2\n",
    "p/models/toy/validation-64.csv": "iteration\n50\n100\n",
}


def test_polluxs_layout_is_read_and_large_batches_accumulate(simulate):
    figures = means(simulate, "p", "--policy", "tiresias", files=POLLUX)["tiresias"]
    assert figures["meanCompletionSeconds"] == 30 + 100 * (1.0 + 0.8)


def pollux_with(old, new):
    return {name: text.replace(old, new) for name, text in POLLUX.items()}


@pytest.mark.parametrize(
    ("args", "files", "error"),
    [
        ("nothing", {}, "nothing: no such file or directory, and not one of mixed"),
        ("--policy best", {}, "no policy 'best'"),
        ("--plot plot.png", {}, "end its name with .svg"),
        ("--fault-speedup nan", {}, "above 0"),
        ("--fault-speedup 10", {}, "give the trace with --faults"),
        ("--plot p.svg", {"p.svg/file": ""}, "p.svg: is a directory"),
        ("--faults f.json", {"f.json": '[{"node_id": "x"}]'}, "f.json: event 0 needs"),
        (".", {}, "has no workloads"),
        ("w.yaml", {"w.yaml": ""}, "this has 0"),
        ("w.yaml", {"w.yaml": f"{HEAD}jobs: [{JOB.replace('steps', 'step')}]"}, "w.yaml:3"),
        ("w.yaml", {"w.yaml": f"{HEAD}jobs: [{JOB.replace('4: 4', 'x: 4')}]"}, "not a number of"),
        ("p", pollux_with("j,5,", "j,soon,"), "w.csv:2: time: 'soon' is not a number"),
        ("p", pollux_with("toy,2,", "toy,2.5,"), "'2.5' is not a whole number"),
        ("p", pollux_with("toy,2,", "toy,2,5,"), "w.csv:2: has 6 cells"),
        ("p", pollux_with(",toy,", ",other,"), "has no application 'other'"),
        ("p", pollux_with("2,64", "2,65"), "validation-65.csv"),
    ],
)
def test_bad_input_is_named(simulate, args, files, error):
    code, out, err = simulate(*args.split(), files=files)
    assert (code, out) == (2, "")
    assert error in err
