"""Runs scripts/ddp.py on both nodes of the test cluster, and checks what it has learned."""

import pytest

from cluster_harness import counts
from harness import SCRIPTS, manifest

APART = {
    "podAntiAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": [
            {
                "topologyKey": "kubernetes.io/hostname",
                # One that a fenced pod keeps, so that its removal wakes the scheduler.
                "labelSelector": {"matchLabels": {"paceline.dev/job": "job"}},
            }
        ]
    }
}
SPREAD = {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
SPREAD |= APART["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][0]


class Training:
    def __init__(self, user, *, apart=True, **sizes):
        self._user = user
        pod = {"affinity": APART} if apart else {"topologySpreadConstraints": [SPREAD]}
        command = ["python", str(SCRIPTS / "ddp.py")]
        user.apply(manifest(command=command, replicas=2, template={"spec": pod}, **sizes))
        self.ranks = user.ranks(1, 2)
        self.on = {pod["spec"]["nodeName"]: pod for pod in user.pods()}
        assert set(self.on) == {"node-1", "node-2"}

    def goes_on(self, round_, world):
        ranks = self._user.ranks(round_, world)
        assert {(rank["world"], rank["resumed"] > 0) for rank in ranks} == {(world, True)}
        return ranks

    def finishes(self, world, **expected):
        status = self._user.finish()
        assert status["counts"] == counts(**expected)
        weights = [event["weights"] for event in self._user.events("done", round=status["round"])]
        assert weights == [weights[0]] * world
        assert weights[0] == pytest.approx([0, 1, 2, 3], abs=0.01)
