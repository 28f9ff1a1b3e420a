"""The operator's port, with real sockets."""

import asyncio
import contextlib
import os
import socket
import ssl

import pytest

from paceline.backends.certificates import encode, issue
from paceline.backends.kubernetes import certificate_authority
from paceline.controller.supervisors import tls_listener
from paceline.controller.supervisors.tls_listener import TlsListener
from paceline.protocol.messages import SERVER_NAME


def contexts(folder):
    issuer = issue("test", certificate_authority._SERVER_LIFE, None)
    own = issue(SERVER_NAME, certificate_authority._SERVER_LIFE, issuer)
    (folder / "pem").write_bytes(b"".join(encode(own).values()))
    server, client = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    server.load_cert_chain(folder / "pem")
    client.load_verify_locations(cadata=encode(issuer)["tls.crt"].decode())
    return server, client


def test_no_handshake_is_spent_on_callers_who_have_hung_up(tmp_path):
    server, client = contexts(tmp_path)
    handshakes = []
    server.sni_callback = lambda _socket, name, _context: handshakes.append(name)

    async def echo(reader, writer):
        writer.write(await reader.readline())
        writer.close()

    async def main():
        with socket.create_server(("127.0.0.1", 0), backlog=100) as port:
            address = port.getsockname()
            for _ in range(50):
                plain = socket.create_connection(address)
                plain.setblocking(False)
                options = {"server_hostname": "gone", "do_handshake_on_connect": False}
                caller = client.wrap_socket(plain, **options)
                with caller, contextlib.suppress(ssl.SSLWantReadError):
                    caller.do_handshake()
            silent = socket.create_connection(address)
            listening = asyncio.create_task(TlsListener(0, server).accept(port, echo))
            reader, writer = await asyncio.open_connection(
                *address, ssl=client, server_hostname=SERVER_NAME
            )
            writer.write(b"hello\n")
            assert await reader.readline() == b"hello\n"
            silent.close()
            listening.cancel()
            await asyncio.wait([listening])

    asyncio.run(main())
    assert handshakes == [SERVER_NAME]


def call(folder, converse, caller):
    """Returns what `caller` makes of a connection to `converse`."""
    server, client = contexts(folder)

    def dial(address):
        plain = socket.create_connection(address)
        with client.wrap_socket(plain, server_hostname=SERVER_NAME) as connection:
            return caller(connection)

    async def main():
        with socket.create_server(("127.0.0.1", 0)) as port:
            listening = asyncio.create_task(TlsListener(0, server).accept(port, converse))
            result = await asyncio.to_thread(dial, port.getsockname())
            listening.cancel()
            await asyncio.wait([listening])
            return result

    return asyncio.run(main())


def test_more_than_a_socket_holds_gets_through_whole_in_both_directions(tmp_path):
    data, was_held_back = os.urandom(16 << 20), []

    async def echo(reader, writer):
        heard = await reader.readexactly(len(data))
        writer.write(heard[:-5])
        was_held_back.append(writer.transport.get_write_buffer_size() > 0)
        writer.write(heard[-5:])
        await reader.read()
        writer.close()

    def caller(connection):
        connection.sendall(data)
        return connection.makefile("rb").read(len(data))

    assert call(tmp_path, echo, caller) == data
    assert was_held_back == [True]


def test_a_caller_who_is_still_talking_hears_why_it_is_refused(tmp_path):
    async def refuse(reader, writer):
        await reader.readline()
        writer.write(b"refused\n")
        writer.close()

    def caller(connection):
        for _ in range(100):
            connection.sendall(b"hello\n")
        return connection.makefile("rb").read()

    assert call(tmp_path, refuse, caller) == b"refused\n"


@contextlib.asynccontextmanager
async def echoing(folder):
    """Yields ways to call it without TLS, and with."""
    server, client = contexts(folder)
    writers = []

    async def echo(reader, writer):
        async for line in reader:
            writer.write(line)
        writer.close()

    async def dial(**options):
        reader, writer = await asyncio.open_connection(*port.getsockname(), **options)
        writers.append(writer)
        return reader, writer

    with socket.create_server(("127.0.0.1", 0)) as port:
        listening = asyncio.create_task(TlsListener(0, server).accept(port, echo))
        async with asyncio.timeout(60):
            yield dial, lambda: dial(ssl=client, server_hostname=SERVER_NAME)
        for writer in writers:
            writer.transport.abort()
        listening.cancel()
        await asyncio.wait([listening])


async def is_served(reader, writer):
    writer.write(b"hello\n")
    return await reader.readline() == b"hello\n"


async def hears_the_end(reader):
    with contextlib.suppress(ConnectionResetError):
        await reader.read()


def test_of_too_many_handshakes_the_oldest_is_dropped_and_no_supervisor(tmp_path, monkeypatch):
    monkeypatch.setattr(tls_listener, "MAX_HANDSHAKES", 5)
    monkeypatch.setattr(tls_listener, "_HANDSHAKE_SECONDS", 3600)

    async def main():
        async with echoing(tmp_path) as (plain, secure):
            early = await secure()
            assert await is_served(*early)
            silent = [(await plain())[0] for _ in range(12)]
            assert await is_served(*await secure())
            for reader in silent[:8]:
                await hears_the_end(reader)
            assert await is_served(*early)
            assert [reader.at_eof() for reader in silent] == [True] * 8 + [False] * 4

    asyncio.run(main())


@pytest.mark.parametrize(
    ("said", "seconds"),
    [
        (b"", 0.5),
        (b"\x16\x03\x01\x02\x00\x01", 0.5),
        (b"GET / HTTP/1.1\r\n\r\n", 3600),
        (b"\x16\x03\x01\xff\xff" + bytes(1 << 20), 3600),
    ],
    ids=["nothing", "half a greeting", "no TLS", "too large a record"],
)
def test_a_caller_who_does_not_shake_hands_is_dropped(tmp_path, monkeypatch, said, seconds):
    async def main():
        async with echoing(tmp_path) as (plain, secure):
            assert await is_served(*(supervisor := await secure()))
            monkeypatch.setattr(tls_listener, "_HANDSHAKE_SECONDS", seconds)
            reader, writer = await plain()
            writer.write(said)
            with contextlib.suppress(BrokenPipeError):
                await hears_the_end(reader)
            assert await is_served(*supervisor)

    asyncio.run(main())
