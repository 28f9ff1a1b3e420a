import asyncio
import itertools
import time

from paceline.controller.workqueue import WorkQueue


def drive(scenario, handle, workers=4):
    async def main():
        queue = WorkQueue(lambda key: handle(queue, key), workers)
        running = asyncio.create_task(queue.run())
        await asyncio.wait_for(scenario(queue), 10)
        assert not running.done()

    asyncio.run(main())


def test_a_key_waits_once_and_has_one_worker_while_others_go_on():
    begun, gate = asyncio.Queue(), asyncio.Event()

    async def handle(_, key):
        begun.put_nowait(key)
        if key == "slow":
            await gate.wait()

    async def scenario(queue):
        for _ in range(3):
            queue.add("slow")
        assert await begun.get() == "slow"
        for key in ["slow", "slow", "other"]:
            queue.add(key)
        assert await begun.get() == "other"
        gate.set()
        assert await begun.get() == "slow"
        queue.add("last")
        assert await begun.get() == "last"

    drive(scenario, handle)


def test_the_earliest_time_wins():
    handled = asyncio.Queue()

    async def handle(_, key):
        handled.put_nowait(key)

    async def scenario(queue):
        for seconds in [0.1, 0.01, 60]:
            queue.add_after("a", seconds)
        queue.add_after("b", 0.2)
        assert [await handled.get(), await handled.get()] == ["a", "b"]

    drive(scenario, handle)


def test_a_failing_key_backs_off_until_it_succeeds(caplog):
    times, done = [], asyncio.Event()

    async def handle(_, key):
        times.append(time.monotonic())
        if len(times) not in (5, 7):
            raise ValueError("broken")
        done.set()

    async def scenario(queue):
        for _ in range(2):
            done.clear()
            queue.add("a")
            await done.wait()

    drive(scenario, handle)
    gaps = [later - earlier for earlier, later in itertools.pairwise(times[:5])]
    assert all(gap >= 0.019 * 2**n for n, gap in enumerate(gaps))
    assert caplog.messages == ["a: broken; trying again"] * 2


def test_a_key_that_keeps_adding_itself_starves_nothing():
    done = asyncio.Event()

    async def handle(queue, key):
        queue.add(key) if key == "busy" else done.set()

    async def scenario(queue):
        queue.add("busy")
        queue.add_after("other", 0.01)
        await done.wait()

    drive(scenario, handle, workers=1)


def test_keys_that_can_wait_let_the_others_go_first():
    async def main():
        handled, training = asyncio.Queue(), {"training-1", "training-2"}
        queue = WorkQueue(handled.put, 1, can_wait=lambda key: key not in training)
        for key in ["new-2", "new-1", "training-2", "new-3", "training-1"]:
            queue.add(key)
        training.add("new-3")
        queue.add("new-3")
        queue.add("new-4")
        running = asyncio.create_task(queue.run())
        order = [await handled.get() for _ in range(6)]
        assert not running.done()
        return order

    assert asyncio.run(main()) == ["training-2", "training-1", "new-3", "new-2", "new-1", "new-4"]
