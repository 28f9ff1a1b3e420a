"""A fake scheduler and kubelet: binds pods, marks them running, and starts fake supervisors."""

import asyncio
import base64
import functools
import itertools
import json
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from bench.scale import plane
from bench.scale.standins import StandIn, trusting
from paceline.api.status import format_time
from paceline.backends.kubernetes import conventions
from paceline.backends.kubernetes.replicas.pod_spec import TOKEN_KEY
from paceline.json_types import Json
from paceline.kube.api import Api, Resource
from paceline.kube.resources import PODS, SECRETS
from paceline.protocol.messages import HEARTBEAT_SECONDS, IDENTITY_VARIABLE, Hello

_BINDINGS = Resource("v1", "bindings", "Binding")
_TICK_SECONDS = 0.02


@dataclass(frozen=True)
class _Pod:
    name: str
    container: str
    hello: Hello
    authority: str

    @staticmethod
    def of(pod: Json) -> "_Pod":
        metadata, (main,) = pod["metadata"], pod["spec"]["containers"]
        (told,) = (each["value"] for each in main["env"] if each["name"] == IDENTITY_VARIABLE)
        authority = metadata["annotations"][conventions.AUTHORITY]
        return _Pod(metadata["name"], main["name"], json.loads(told)["hello"], authority)


class Kubelet:
    def __init__(self, api: Api, namespace: str, tasks: asyncio.TaskGroup) -> None:
        self.standins: list[StandIn] = []
        self.reports_steps = False
        self._api, self._namespace, self._tasks = api, namespace, tasks
        self._holders: Counter[tuple[str, int]] = Counter()  # by job and round
        self._latest: dict[tuple[str, int], float] = {}
        self._lives = [
            tasks.create_task(self._repeat(HEARTBEAT_SECONDS, StandIn.beat)),
            tasks.create_task(self._repeat(1, self._step)),
        ]

    async def run_pods(self) -> None:
        api, namespace = self._api, self._namespace
        pods = [_Pod.of(pod) async for page, _ in api.pages(PODS, namespace) for pod in page]
        tokens = {
            secret["metadata"]["labels"][conventions.UID]: secret["data"][TOKEN_KEY]
            for secret in await api.list(SECRETS, namespace)
        }
        tls = trusting(pods[0].authority)

        async def run(numbered: tuple[int, _Pod]) -> None:
            number, pod = numbered
            address = f"10.245.{number // 250}.{number % 250 + 1}"  # which nothing connects to
            await self._start(pod, f"node-{number // plane.PODS_A_NODE}", address)
            pod.hello["token"] = base64.b64decode(tokens[pod.hello["job"]]).decode()
            on_round = functools.partial(self._note, pod.hello["job"])
            self.standins.append(standin := StandIn(pod.hello, address, tls, on_round))
            self._lives.append(self._tasks.create_task(standin.live()))

        await plane.each(run, enumerate(pods), at_once=8)

    async def recover(self, culprit: StandIn, replicas: int) -> float:
        """Fails `culprit`, and returns the seconds until all replicas have the next round."""
        awaited, began = (culprit.hello["job"], culprit.round + 1), time.monotonic()
        culprit.fail()

        async def all_hold_it() -> bool:
            return self._holders[awaited] == replicas

        await plane.until("the next round", all_hold_it, _TICK_SECONDS)
        return self._latest[awaited] - began

    def close(self) -> None:
        for task in self._lives:
            task.cancel()

    def _step(self, standin: StandIn) -> None:
        if self.reports_steps:
            standin.step()

    def _note(self, job: str, round_: int) -> None:
        self._holders[job, round_] += 1
        self._latest[job, round_] = time.monotonic()

    async def _start(self, pod: _Pod, node: str, address: str) -> None:
        named = {"name": pod.name, "namespace": self._namespace}
        await self._api.create(_BINDINGS, {"metadata": named, "target": {"name": node}})
        container = {"name": pod.container, "image": "", "imageID": "", "ready": True}
        container |= {"state": {"running": {"startedAt": format_time(time.time())}}}
        status = {"phase": "Running", "hostIP": "127.0.0.1", "podIP": address}
        patch = {"status": status | {"containerStatuses": [container]}}
        await self._api.patch(PODS, self._namespace, pod.name, patch, subresource="status")

    async def _repeat(self, seconds: float, act: Callable[[StandIn], object]) -> None:
        """Calls `act` for every supervisor once in each period, at evenly spread times."""
        slices, began = round(seconds / _TICK_SECONDS), time.monotonic()
        for tick in itertools.count():
            for standin in self.standins[tick % slices :: slices]:
                act(standin)
            await asyncio.sleep(began + tick * _TICK_SECONDS - time.monotonic())
