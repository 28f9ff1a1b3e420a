"""Queues and their like, ours and Kueue's, and devices to share."""

import contextlib
import json

from harness import until
from paceline.kube.resources import NODES


def ours(kind, name, **spec):
    return {"apiVersion": "paceline.dev/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def kueues(kind, name, version="v1beta2", **fields):
    head = {"apiVersion": f"kueue.x-k8s.io/{version}", "kind": kind, "metadata": {"name": name}}
    return head | fields


def group(*flavors, **limits):
    """A resource group of Kueue's. Each flavor is a name and its quotas."""
    return {
        "coveredResources": list(flavors[0][1]),
        "flavors": [
            {
                "name": name,
                "resources": [{"name": k, "nominalQuota": v, **limits} for k, v in quotas.items()],
            }
            for name, quotas in flavors
        ],
    }


@contextlib.contextmanager
def devices(user, resource, **by_node):
    """Patches an extended resource into nodes. Tests that run side by side use different ones."""

    def patch(node, amount):
        amounts = {field: {resource: amount} for field in ("capacity", "allocatable")}
        user.kube.patch(NODES, None, node, {"status": amounts}, subresource="status")

    try:
        for node, count in by_node.items():
            patch(node, str(count))
        yield
    finally:
        for node in by_node:
            patch(node, None)


def nodes_of(user):
    usable = (node for node in user.kube.list(NODES, None) if not node["spec"].get("taints"))
    return sorted(node["metadata"]["name"] for node in usable)


@contextlib.contextmanager
def applied(user, *objects):
    """They belong to no namespace, so they must be taken away again."""
    names = [line.split()[0] for line in user.apply(*objects).stdout.splitlines()]
    try:
        yield
    finally:
        user("delete", *names)


def overview(user):
    return json.loads(user("queue", "-o", "json").stdout)


def in_line(user, name="job"):
    """The job's row, once it has a place. On a cluster that may trail its status."""

    def find():
        rows = overview(user)["waiting"]
        return next((row for row in rows if row["name"] == name and row["place"]), None)

    return until(find, lambda: overview(user), pause=user.pause)
