"""Commands that span machines are refused, and those for one machine are not."""

import pytest

from paceline.protocol.commands.multi_node import check_nodes, check_started_once, node_options
from paceline.protocol.commands.torchrun import TorchrunError, parse_command


def variables(text):
    return dict(word.split("=") for word in text.split() if word[0].isupper() and "=" in word)


def check(line, replicas=1, *, foreign=False):
    env = variables(line)
    words = [word for word in line.split() if word.partition("=")[0] not in env]
    nodes = node_options(parse_command(["torchrun", *words, "a.py"], env), env)
    check_nodes(nodes, {"replicas": replicas, "elastic_nodes": foreign})


@pytest.mark.parametrize(
    ("line", "replicas", "sign"),
    [
        ("--node-rank 1", 1, "it is node 1"),
        ("--nnodes 2 --node_rank=0 --master_addr localhost", 1, "it is node 0 of 2"),
        ("--nnodes 2 --master-addr 10.0.0.1", 1, "2 nodes connect to 10.0.0.1"),
        ("--nnodes 1:4 --rdzv-endpoint head:29400", 1, "4 nodes connect to head:29400"),
        ("--nnodes 2 --rdzv-endpoint [fd00::1]:29400", 1, "2 nodes connect to"),
        ("PET_NNODES=2 PET_NODE_RANK=0", 1, "it is node 0 of 2"),
        ("PET_RDZV_ENDPOINT=head --nnodes 2", 1, "2 nodes connect to head"),
        ("--nnodes 2 --node-rank 1", 2, "it is node 1"),
        ("--nnodes 4 --master-addr head", 2, "4 nodes connect to head"),
    ],
)
def test_a_call_for_several_machines_is_refused(line, replicas, sign):
    with pytest.raises(TorchrunError, match=f"spans several machines.*{sign}"):
        check(line, replicas)


@pytest.mark.parametrize(
    ("line", "replicas"),
    [
        ("--nnodes 1:4", 1),
        ("--nnodes 1 --node-rank 0 --master-addr 10.0.0.1", 1),
        ("--rdzv-endpoint head:29400", 1),
        ("--nnodes 2 --rdzv-endpoint localhost:0", 1),
        ("--nnodes 2 --rdzv-endpoint [::1]:1 --master-addr 127.0.0.2", 1),
        ("--nnodes 2 --standalone PET_RDZV_ENDPOINT=head", 1),
        ("PET_NODE_RANK=1 --node-rank 0", 1),
        ("--nnodes 2 --node-rank 0 --master-addr job-master-0", 2),
        ("--nnodes 1:8 --rdzv-endpoint etcd:2379", 2),
        ("--nnodes $(WORLD_SIZE) --node-rank $(RANK) --master-addr $(MASTER_ADDR)", 1),
    ],
)
def test_a_call_whose_nodes_are_the_replicas_is_not(line, replicas):
    check(line, replicas)


def test_an_operators_elastic_job_may_have_one_replica():
    check("--nnodes 1:4 --rdzv-endpoint etcd:2379", foreign=True)


STEP = "SLURM_PROCID=0 SLURM_STEP_ID=0"


@pytest.mark.parametrize(
    ("env", "sign"),
    [
        (f"{STEP} SLURM_STEP_NUM_NODES=2 SLURM_STEP_NUM_TASKS=2", "SLURM_STEP_NUM_NODES=2"),
        (f"{STEP} SLURM_STEP_NUM_NODES=1 SLURM_STEP_NUM_TASKS=8", "SLURM_STEP_NUM_TASKS=8"),
        (f"{STEP} SLURM_NTASKS=2", "SLURM_NTASKS=2"),
        ("SLURM_PROCID=1", "SLURM_PROCID=1"),
        ("OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE=2"),
        ("PMI_SIZE=4", "PMI_SIZE=4"),
        (f"{STEP} SLURM_NNODES=2 SLURM_STEP_NUM_NODES=1 SLURM_STEP_NUM_TASKS=1", None),
        ("SLURM_PROCID=0 SLURM_NNODES=2 SLURM_NTASKS=16", None),  # a batch script
        ("SLURM_PROCID=0 SLURM_STEP_ID=4294967290 SLURM_NTASKS=8", None),  # salloc's shell
        (f"{STEP} SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=1", None),
        ("SLURM_PROCID=3 PACELINE_INDEPENDENT_TASKS=1", None),
        ("OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0", None),
    ],
)
def test_a_command_that_was_started_several_times_is_refused(env, sign):
    if sign is None:
        check_started_once(variables(env))
    else:
        with pytest.raises(TorchrunError, match=sign):
            check_started_once(variables(env))
