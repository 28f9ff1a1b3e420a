"""Picks the back end."""

from collections.abc import Callable

from paceline.client.base import Client
from paceline.client.standalone.client import LocalClient


def connect(context: str | None, namespace: str | None, warn: Callable[[str], None]) -> Client:
    if not context:
        return LocalClient(namespace)
    from paceline.client.kubernetes.client import ClusterClient  # slow to import

    return ClusterClient(context, namespace, warn)
