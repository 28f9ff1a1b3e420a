"""What a real API server cannot be made to do on demand: 410, 429 and stalls."""

import asyncio
import json
import time

import pytest
from aiohttp import web

from paceline.kube.api import Api, ApiError
from paceline.kube.cache import Cache
from paceline.kube.lease import Lease
from paceline.kube.resources import PODS

GONE = {"kind": "Status", "code": 410, "reason": "Expired", "message": "too old"}


def pod(name, version):
    return {"metadata": {"namespace": "n", "name": name, "uid": name, "resourceVersion": version}}


def page(version, *pods, **metadata):
    return {"metadata": {"resourceVersion": version, **metadata}, "items": list(pods)}


class Server:
    """Hands each request to the test, which answers it or lets it stall."""

    def __init__(self):
        self.requests = asyncio.Queue()
        self.changes = asyncio.Queue()

    async def handle(self, request):
        answer = asyncio.get_running_loop().create_future()
        self.requests.put_nowait((request, answer))
        return await answer

    async def answer(self, body, status=200, **headers):
        request, answer = await self.requests.get()
        answer.set_result(web.json_response(body, status=status, headers=headers))
        return request

    async def stream(self, *events):
        """Leaves the stream open."""
        request, _ = await self.requests.get()
        response = web.StreamResponse()
        await response.prepare(request)
        for kind, obj in events:
            await response.write(json.dumps({"type": kind, "object": obj}).encode() + b"\n")
        return request

    def cache(self, api, **options):
        def slim(obj):
            return obj["metadata"]["name"] + obj["metadata"]["resourceVersion"]

        cache = Cache(api, PODS, [], lambda *c: self.changes.put_nowait(c), slim=slim, **options)
        self.task = asyncio.create_task(cache.run())
        return cache

    def changed(self):
        return [self.changes.get_nowait() for _ in range(self.changes.qsize())]


@pytest.fixture
def play(tmp_path, monkeypatch):
    async def main(scenario):
        server = Server()
        runner = web.ServerRunner(web.Server(server.handle), shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        cluster = {"server": f"http://127.0.0.1:{runner.addresses[0][1]}"}
        config = {
            "clusters": [{"name": "c", "cluster": cluster}],
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        api = await Api.connect("c")
        try:
            await asyncio.wait_for(scenario(server, api), 20)
        finally:
            await runner.cleanup()
            await api.close()

    return lambda scenario: asyncio.run(main(scenario))


@pytest.mark.parametrize("in_stream", [False, True])
def test_an_expired_watch_lists_again_and_reports_the_difference(play, in_stream):
    async def scenario(server, api):
        server.cache(api)
        await server.answer(page("3", pod("same", "1"), pod("changed", "2"), pod("gone", "3")))
        await (server.stream(("ERROR", GONE)) if in_stream else server.answer(GONE, 410))
        server.changed()
        await server.answer(page("9", pod("same", "1"), pod("changed", "7"), pod("new", "8")))
        assert (await server.stream()).query["resourceVersion"] == "9"
        assert server.changed() == [("gone3", None), ("changed2", "changed7"), (None, "new8")]

    play(scenario)


def test_a_list_that_our_writes_overtook_undoes_none_of_them(play):
    async def scenario(server, api):
        cache = server.cache(api)
        await server.answer(page("2", pod("a", "1"), pod("gone", "2")))
        await server.answer(GONE, 410)
        await server.answer(page("5", pod("a", "4"), **{"continue": "more"}))
        cache.put(pod("a", "7"))
        cache.put(pod("b", "8"))
        await server.answer(page("5"))
        await server.stream(("MODIFIED", pod("a", "6")), ("ADDED", pod("last", "9")))
        cache.put(pod("gone", "3"))
        seen = []
        while (change := await server.changes.get()) != (None, "last9"):
            seen.append(change)
        assert seen[2:] == [("a1", "a7"), (None, "b8"), ("gone2", None)]
        assert cache.values() == ["a7", "b8", "last9"]

    play(scenario)


def test_a_second_reader_hears_of_every_change_even_if_the_first_cannot_read_it(play):
    async def scenario(server, api):
        heard = asyncio.Queue()

        def picky(obj):
            return int(obj["metadata"]["name"])

        cache = Cache(api, PODS, [], lambda old, new: None, slim=picky)
        cache.share(lambda *change: heard.put_nowait(change), lambda obj: obj["metadata"]["name"])
        server.task = asyncio.create_task(cache.run())
        await server.answer(page("3", pod("1", "1"), pod("word", "2"), pod("2", "3")))
        await server.stream(("DELETED", pod("1", "4")), ("ERROR", GONE))
        await server.answer(page("6", pod("word", "2")))
        await server.stream()
        cache.put(pod("3", "7"))
        changes = [heard.get_nowait() for _ in range(heard.qsize())]
        listed, gone = [(None, "1"), (None, "word"), (None, "2")], [("1", None), ("2", None)]
        assert changes == [*listed, *gone, (None, "3")]
        assert cache.values() == [3]

    play(scenario)


def test_a_list_that_expires_between_pages_begins_again(play):
    async def scenario(server, api):
        listing = asyncio.create_task(api.list(PODS, None))
        await server.answer(page("2", pod("old", "1"), **{"continue": "more"}))
        await server.answer(GONE, 410)
        assert "continue" not in (await server.answer(page("9", pod("new", "8")))).query
        assert [each["metadata"]["name"] for each in await listing] == ["new"]

    play(scenario)


def test_a_stalled_watch_goes_on_from_its_last_bookmark(play):
    async def scenario(server, api):
        cache = server.cache(api, watch_seconds=1)
        await server.answer(page("1"))
        await server.stream(("BOOKMARK", {"metadata": {"resourceVersion": "5"}}))
        again = await server.stream(("ADDED", pod("a", "6")))
        assert again.query["resourceVersion"] == "5"
        assert await server.changes.get() == (None, "a6")
        assert cache.error is None

    play(scenario)


def test_endless_refusals_are_not_met_with_a_storm(play):
    async def scenario(server, api):
        server.cache(api)
        began = time.monotonic()
        for _ in range(6):
            await server.answer(GONE, 410)
        assert time.monotonic() - began > 0.7

    play(scenario)


def test_a_busy_server_is_given_the_time_that_it_asks_for(play):
    async def scenario(server, api):
        getting = asyncio.create_task(api.get(PODS, "n", "a"))
        await server.answer({}, 429, **{"Retry-After": "1"})
        began = time.monotonic()
        await server.answer(pod("a", "1"))
        assert time.monotonic() - began >= 1
        assert await getting == pod("a", "1")

        getting = asyncio.create_task(api.get(PODS, "n", "a", timeout=5))
        await server.answer({}, 429, **{"Retry-After": "60"})
        with pytest.raises(ApiError) as raised:
            await getting
        assert raised.value.code == 429

    play(scenario)


def test_connections_are_kept_until_one_stalls(play):
    async def scenario(server, api):
        async def ports_of(count):
            getting = asyncio.gather(*(api.get(PODS, "n", "a") for _ in range(count)))
            requests = [await server.requests.get() for _ in range(count)]
            for _, answer in requests:
                answer.set_result(web.json_response({}))
            await getting
            return {request.transport.get_extra_info("peername") for request, _ in requests}

        kept = await ports_of(3)
        assert await ports_of(3) == kept
        with pytest.raises(ApiError, match="did not answer in time") as raised:
            await api.get(PODS, "n", "a", timeout=0.3)
        assert raised.value.code == 0
        await server.requests.get()
        assert not await ports_of(1) & kept

    play(scenario)


def test_a_request_on_a_stalled_connection_that_breaks_is_sent_again(play):
    async def scenario(server, api):
        patching = asyncio.create_task(api.patch(PODS, "n", "a", {}))
        request, _ = await server.requests.get()
        request.transport.abort()
        await server.answer(pod("a", "1"))
        assert await patching == pod("a", "1")

    play(scenario)


def test_a_leader_whose_renewals_stall_gives_up_before_its_lease_ends(play):
    async def scenario(server, api):
        lease = Lease(api, "n", "leader", "me", duration=3600, renew=2, renew_deadline=4)
        began = time.monotonic()
        acquiring = asyncio.create_task(lease.acquire())
        await server.answer(pod("leader", "1"))
        await server.answer(pod("leader", "2") | {"spec": {}})
        assert await acquiring == 2
        await lease.hold()
        assert time.monotonic() - began > 3.9
        assert not lease.held

    play(scenario)
