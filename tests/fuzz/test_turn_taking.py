"""How the controller shares its time among supervisors, on each event loop that it runs on."""

import asyncio
import contextlib
import functools
import time

import pytest
import uvloop

from paceline.controller.supervisors.sessions import BUFFER_BYTES, Connections
from paceline.protocol.messages import VERSION, encode

pytestmark = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


@contextlib.asynccontextmanager
async def lobby(hear):
    """Gives a function that connects as a job's supervisor. `hear` gets the job of each message."""

    @contextlib.contextmanager
    def admit(hello, session):
        session.send({})
        yield lambda _: hear(hello["job"])

    async def join(job):
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writers.callback(writer.close)
        hello = {"version": VERSION, "job": job, "role": "a", "index": 0, "incarnation": 1}
        writer.write(encode({"hello": hello | {"token": ""}}))
        await reader.readline()
        return writer

    converse = functools.partial(Connections().serve, open_session=admit)
    server = await asyncio.start_server(converse, "127.0.0.1", 0, limit=BUFFER_BYTES)
    with contextlib.closing(server), contextlib.ExitStack() as writers:
        yield join


def test_another_job_is_heard_in_the_middle_of_a_burst(run):
    async def main():
        heard, is_heard = [], asyncio.Event()

        def hear(job):
            heard.append(job)
            if job == "quiet":
                is_heard.set()
            elif len(heard) == 1:
                quiet.write(b"{}\n")
            elif not is_heard.is_set():
                time.sleep(0.01)  # as a message that is dear to read would take

        async with lobby(hear) as join:
            quiet, loud = await join("quiet"), await join("loud")
            loud.write(b"{}\n" * 500)
            await is_heard.wait()
        return heard.index("quiet")

    assert run(main()) < 250


def test_connecting_again_does_not_lift_the_limit_on_messages(run):
    async def main():
        heard, began = asyncio.Queue(), time.monotonic()
        async with lobby(heard.put_nowait) as join:
            for count in (2000, 10):
                (writer := await join("job")).write(b"{}\n" * count)
                for _ in range(count):
                    await heard.get()
                writer.close()
        return time.monotonic() - began

    # A burst is 2,000, and then there are 20 a second. A busy machine only adds to this.
    assert run(main()) > 0.4
