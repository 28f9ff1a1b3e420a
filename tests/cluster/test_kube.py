"""The Kubernetes client layer against a real API server."""

import asyncio
import json
import os
import subprocess
import sys
import time
import uuid

import pytest

from cluster_harness import BUSYBOX
from paceline.errors import InputError
from paceline.kube.api import Api, ApiError
from paceline.kube.cache import Cache
from paceline.kube.lease import Lease
from paceline.kube.resources import CONFIG_MAPS, LEASES, NAMESPACES, PODS


def kubectl(*words):
    return subprocess.run(["kubectl", *words], check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def context():
    return kubectl("config", "current-context").strip()


@pytest.fixture
def play(context):
    async def main(scenario):
        api, namespace = await Api.connect(context, rate=None), f"kube-{uuid.uuid4().hex[:8]}"
        await api.create(NAMESPACES, {"metadata": {"name": namespace}})
        try:
            await asyncio.wait_for(scenario(api, namespace), 90)
        finally:
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await api.delete(NAMESPACES, None, namespace)
            await api.close()

    return lambda scenario: asyncio.run(main(scenario))


def item(namespace, name, **data):
    return {"metadata": {"namespace": namespace, "name": name, "labels": {"a": "b"}}, "data": data}


async def code_of(request):
    with pytest.raises(ApiError) as raised:
        await request
    return raised.value.code


async def eventually(condition):
    while not await condition():
        await asyncio.sleep(0.1)


def test_every_verb(play):
    async def scenario(api, namespace):
        where = CONFIG_MAPS, namespace, "one"
        await api.create(CONFIG_MAPS, item(namespace, "one"), dry_run=True)
        assert await code_of(api.get(*where)) == 404
        first = await api.create(CONFIG_MAPS, item(namespace, "one", a="1"))
        assert await code_of(api.create(CONFIG_MAPS, item(namespace, "one"))) == 409
        await api.replace(CONFIG_MAPS, first | {"data": {"a": "2"}})
        assert await code_of(api.replace(CONFIG_MAPS, first)) == 409
        await api.patch(*where, {"data": {"b": "3"}})
        await api.patch(*where, {"data": {"c": "4"}}, "strategic")
        await api.patch(*where, [{"op": "remove", "path": "/data/b"}], "json")
        applied = await api.apply(CONFIG_MAPS, item(namespace, "one", a="\N{ROCKET}\x7f\x85\u2028"))
        assert applied["data"] == {"a": "\N{ROCKET}\x7f\x85\u2028", "c": "4"}
        assert await code_of(api.delete(*where, uid="another")) == 409
        await api.delete(*where, dry_run=True)
        await api.delete(*where, uid=first["metadata"]["uid"], grace=0, propagation="Background")
        assert await code_of(api.get(*where)) == 404

    play(scenario)


def test_a_list_is_paged_and_selected(play, monkeypatch):
    monkeypatch.setattr("paceline.kube.api._PAGE_ITEMS", 2)

    async def scenario(api, namespace):
        for name in "abcde":
            await api.create(CONFIG_MAPS, item(namespace, name))
        await api.create(CONFIG_MAPS, {"metadata": {"namespace": namespace, "name": "bare"}})
        assert len([page async for page in api.pages(CONFIG_MAPS, namespace, "a=b")]) >= 3
        listed = await api.list(CONFIG_MAPS, namespace, "a=b")
        assert "".join(each["metadata"]["name"] for each in listed) == "abcde"
        assert {each["kind"] for each in listed} == {"ConfigMap"}

    play(scenario)


def test_the_rate_limit_belongs_to_one_api(play, context):
    async def scenario(api, namespace):
        slow = await Api.connect(context, rate=5)
        began = time.monotonic()
        queued = asyncio.gather(*(slow.get(NAMESPACES, None, namespace) for _ in range(25)))
        await asyncio.gather(*(api.get(NAMESPACES, None, namespace) for _ in range(25)))
        assert not queued.done()
        await queued
        assert time.monotonic() - began >= 2.9
        await slow.close()

    play(scenario)


def test_a_refused_token_is_fetched_again_from_its_plugin(play, tmp_path, monkeypatch):
    config = json.loads(kubectl("config", "view", "--minify", "--flatten", "-o", "json"))
    plugin = (
        "import json, sys; tokens = open(sys.argv[1]).read().split();"
        "open(sys.argv[1], 'w').write(tokens[-1]);"
        "print(json.dumps({'apiVersion': 'client.authentication.k8s.io/v1',"
        "'kind': 'ExecCredential', 'status': {'token': tokens[0]}}))"
    )
    config["users"][0]["user"] = {
        "exec": {
            "apiVersion": "client.authentication.k8s.io/v1",
            "command": sys.executable,
            "args": ["-c", plugin, str(tmp_path / "tokens")],
        }
    }

    async def scenario(api, namespace):
        kubectl("-n", namespace, "create", "serviceaccount", "nobody")
        token = kubectl("-n", namespace, "create", "token", "nobody")
        (tmp_path / "tokens").write_text(f"expired {token}")
        config["contexts"][0]["context"]["namespace"] = namespace
        (tmp_path / "config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        nobody = await Api.connect(config["current-context"])
        assert nobody.namespace == namespace
        with pytest.raises(ApiError, match=f"{namespace}:nobody.* cannot list") as raised:
            await nobody.list(PODS, namespace)
        assert (raised.value.code, raised.value.reason) == (403, "Forbidden")
        await nobody.close()

    play(scenario)


def test_a_wrong_context_or_kubeconfig_is_named(context, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=f"there is no context nowhere in .*; it has .*{context}"):
        asyncio.run(Api.connect("nowhere"))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    with pytest.raises(InputError, match="there is no kubeconfig at"):
        asyncio.run(Api.connect(context))
    (tmp_path / "config").write_text("users: [{")
    with pytest.raises(InputError, match="is not a valid kubeconfig"):
        asyncio.run(Api.connect(context))


class Watched:
    def __init__(self, api, namespaces):
        self.changes = asyncio.Queue()
        self.cache = Cache(
            api,
            CONFIG_MAPS,
            namespaces,
            lambda *change: self.changes.put_nowait(change),
            selector="a=b",
            slim=lambda obj: int(obj["data"]["n"]),
        )
        self.task = asyncio.create_task(self.cache.run())

    async def next(self, count):
        return [await self.changes.get() for _ in range(count)]


def test_a_cache_follows_changes_past_huge_and_unreadable_objects(play):
    async def scenario(api, namespace):
        await api.create(CONFIG_MAPS, item(namespace, "bad-at-first", n="no number"))
        first = await api.create(CONFIG_MAPS, item(namespace, "one", n="1"))
        watched = Watched(api, [namespace, f"{namespace}-empty"])
        await watched.cache.synced.wait()
        assert watched.cache.get(first["metadata"]["uid"]) == 1
        await api.create(CONFIG_MAPS, item(namespace, "bad-later", n="no number"))
        await api.replace(CONFIG_MAPS, item(namespace, "one", n="2", pad='"' * 1_000_000))
        await api.replace(CONFIG_MAPS, item(namespace, "bad-at-first", n="3"))
        await api.delete(CONFIG_MAPS, namespace, "one")
        assert await watched.next(4) == [(None, 1), (1, 2), (None, 3), (2, None)]
        assert watched.cache.values() == [3]

    play(scenario)


def test_our_own_writes_never_move_a_cache_backwards(play):
    async def scenario(api, namespace):
        written = [await api.create(CONFIG_MAPS, item(namespace, "one", n="0"))]
        watched = Watched(api, [namespace])
        for n in range(1, 20):
            written.append(await api.replace(CONFIG_MAPS, item(namespace, "one", n=str(n))))
            watched.cache.put(written[-1])
            watched.cache.put(written[-2])
            assert watched.cache.values() == [n]
        await watched.cache.synced.wait()
        watched.cache.put(await api.delete(CONFIG_MAPS, namespace, "one"))
        seen = []
        while (new := (await watched.changes.get())[1]) is not None:
            seen.append(new)
        assert seen == sorted(set(seen))
        watched.cache.put(written[-1])
        assert watched.cache.values() == []

    play(scenario)


def candidate(api, namespace, identity, duration=3):
    limits = {"duration": duration, "renew": 0.4, "renew_deadline": duration - 1}
    return Lease(api, namespace, "leader", identity, **limits)


def test_a_standby_waits_for_a_live_leader_and_follows_one_that_releases(play):
    async def scenario(api, namespace):
        leader, standby = (candidate(api, namespace, name, duration=8) for name in "ab")
        term = await leader.acquire(never_held=True)
        holding, waiting = map(asyncio.create_task, [leader.hold(), standby.acquire()])
        await api.patch(LEASES, namespace, "leader", {"metadata": {"labels": {"a": "b"}}})
        done, _ = await asyncio.wait([holding, waiting], timeout=10)
        assert not done
        holding.cancel()
        await leader.release()
        assert await asyncio.wait_for(waiting, 6) > term
        assert standby.held and not leader.held

    play(scenario)


def test_a_silent_leader_is_replaced_only_after_it_must_have_given_up(play):
    async def scenario(api, namespace):
        leader = candidate(api, namespace, "a")
        term = await leader.acquire()
        assert await candidate(api, namespace, "b").acquire() > term
        assert not leader.held
        await leader.release()
        assert (await api.get(LEASES, namespace, "leader"))["spec"]["holderIdentity"] == "b"

    play(scenario)


def test_a_restarted_leader_takes_over_at_once_with_a_new_term(play):
    async def scenario(api, namespace):
        before = candidate(api, namespace, "a", duration=8)
        term = await before.acquire(never_held=True)
        again = candidate(api, namespace, "a", duration=8)
        assert await asyncio.wait_for(again.acquire(), 6) > term
        await before.hold()

    play(scenario)


def test_deleting_the_lease_gives_neither_two_leaders_nor_a_lower_term(play):
    async def scenario(api, namespace):
        leader = candidate(api, namespace, "a")
        await leader.acquire()
        term = await leader.acquire()
        holding = asyncio.create_task(leader.hold())
        await api.delete(LEASES, namespace, "leader")
        assert await candidate(api, namespace, "b").acquire() > term
        assert holding.done()

    play(scenario)


def test_logs_have_timestamps_and_can_be_followed(play):
    container = {
        "name": "main",
        "image": os.environ.get("PACELINE_TEST_BUSYBOX", BUSYBOX),
        "command": ["sh", "-c", "echo one; sleep 1; echo two"],
    }

    async def scenario(api, namespace):
        spec = {"restartPolicy": "Never", "containers": [container]}
        pod = {"metadata": {"namespace": namespace, "name": "talk"}, "spec": spec}

        async def created():
            try:
                return await api.create(PODS, pod)
            except ApiError as error:
                assert "serviceaccount" in error.message  # a new namespace has none at first

        async def begun():
            return (await api.get(PODS, namespace, "talk"))["status"]["phase"] != "Pending"

        await eventually(created)
        await eventually(begun)
        lines = [line async for line in api.logs(namespace, "talk", "main", follow=True)]
        assert [line.partition(b"Z ")[2] for line in lines] == [b"one\n", b"two\n"]
        since = lines[1].split()[0].decode()
        for options in [{"tail_lines": 1}, {"since_time": since}]:
            log = api.logs(namespace, "talk", "main", **options)
            assert [line async for line in log] == lines[1:]

    play(scenario)
