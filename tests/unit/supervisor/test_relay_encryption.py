"""What passes between a launcher and a host, seen and changed by a proxy on loopback."""

import asyncio
import contextlib
import json
import os
import sys

import pytest

from paceline.backends.certificates import relay_certificate
from paceline.supervisor.relay import standin, tls, wire
from paceline.supervisor.relay.channel import BROKEN, Channel
from paceline.supervisor.relay.wire import Kind

CERTIFICATE = relay_certificate()
KEY = tls.new_key(CERTIFICATE)


class Network:
    """A host that answers one command, behind a proxy that may flip the byte at `spoil`."""

    def __init__(self, folder, certificate=CERTIFICATE, spoil=None):
        self.seen, self.commands = b"", []
        self._folder, self._spoil = folder, spoil
        self._context = tls.server_context(certificate, str(folder))

    async def call(self, caller):
        async with (
            await asyncio.start_server(self._serve, "127.0.0.1") as self._host,
            await asyncio.start_server(self._forward, "127.0.0.1") as proxy,
        ):
            return await caller(self._folder, proxy.sockets[0].getsockname()[1])

    async def _serve(self, reader, writer):
        with contextlib.closing(Channel(reader, writer)) as channel, contextlib.suppress(*BROKEN):
            await channel.authenticate_as_host(KEY, self._context)
            self.commands.append(json.loads((await channel.receive())[1])["line"])
            channel.send(Kind.OUTPUT, b"the output")
            channel.send(Kind.EXIT, b"\0")
            while True:
                await channel.receive()

    async def _forward(self, reader, writer):
        back, onward = await asyncio.open_connection(*self._host.sockets[0].getsockname())
        await asyncio.gather(self._copy(reader, onward, self._spoil), self._copy(back, writer))

    async def _copy(self, reader, writer, spoil=None):
        passed = 0
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := bytearray(await reader.read(1 << 16)):
                if spoil is not None and 0 <= spoil - passed < len(data):
                    data[spoil - passed] ^= 1
                passed, self.seen = passed + len(data), self.seen + data
                writer.write(data)


LINE = "the command " + "x" * 5000


async def stand_in(folder, port):
    host = {"address": "127.0.0.1", "port": port, "key": KEY, "facts": None}
    (folder / "hosts.json").write_text(json.dumps({"hosts": {"w": host}, "ssh_key": ""}))
    words = [sys.executable, standin.__file__, folder / "hosts.json", "-n", "w", LINE]
    process = await asyncio.create_subprocess_exec(words[0], "-I", *words[1:], stdout=-1)
    return (await process.communicate())[0]


async def supervisor(_folder, port):
    with contextlib.closing(Channel(*await asyncio.open_connection("127.0.0.1", port))) as channel:
        with contextlib.suppress(*BROKEN):
            await channel.authenticate_as_launcher(KEY)
            channel.send(Kind.RUN, json.dumps({"line": LINE}).encode())
            return (await channel.receive())[1]
        return b""


@pytest.mark.parametrize("caller", [stand_in, supervisor])
def test_nothing_can_be_read_or_changed_on_the_way(tmp_path, caller):
    honest = Network(tmp_path)
    assert asyncio.run(honest.call(caller)) == b"the output"
    assert honest.commands == [LINE] and len(honest.seen) > len(LINE)
    assert b"the command" not in honest.seen and b"the output" not in honest.seen
    for network in (Network(tmp_path, spoil=4000), Network(tmp_path, relay_certificate())):
        assert asyncio.run(network.call(caller)) == b""
        assert network.commands == []


@pytest.mark.parametrize("with_tls", [True, False])
def test_a_passed_on_handshake_gives_no_access_but_a_launcher_of_before_tls_has_it(
    tmp_path, with_tls
):
    async def caller(_folder, port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer), contextlib.suppress(*BROKEN):
            greeting = await reader.readexactly(len(wire.GREETING) + wire.TOKEN_BYTES)
            writer.write(wire.answer(KEY, greeting, bytes(32), with_tls=with_tls))
            await reader.readexactly(wire.TOKEN_BYTES)
            if with_tls:
                await writer.start_tls(tls.client_context())
                writer.write(os.urandom(wire.TOKEN_BYTES))
            writer.write(wire.frame(Kind.RUN, b'{"line": "true"}'))
            await reader.read(1)

    network = Network(tmp_path)
    asyncio.run(network.call(caller))
    assert network.commands == ([] if with_tls else ["true"])
