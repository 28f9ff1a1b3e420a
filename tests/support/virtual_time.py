"""An event loop on a virtual clock. When nothing is ready, it jumps to the next timer."""

import asyncio
import concurrent.futures
import selectors
import time
from unittest import mock

# Each pass of the loop takes some time, so that a deadline is really reached after a wait for it.
_PASS_SECONDS = 1e-5


class _Selector(selectors.DefaultSelector):
    def __init__(self, loop):
        super().__init__()
        self._loop = loop

    def select(self, timeout=None):
        events = super().select(0)
        assert events or timeout is not None, "every task waits, and no timer is set"
        self._loop.now += _PASS_SECONDS + (0 if events else timeout)
        return events


class _InlineExecutor(concurrent.futures.ThreadPoolExecutor):
    """The clock would run on while a real thread works."""

    def submit(self, function, /, *args):
        future = concurrent.futures.Future()
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)
        return future


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 1000.0  # adding to it is a stall of the whole machine
        self.wall_offset = 1.8e9  # adding to it is a step of the wall clock
        super().__init__(_Selector(self))
        self.set_default_executor(_InlineExecutor())

    def time(self):
        return self.now

    def run_forever(self):
        wall = lambda: self.now + self.wall_offset  # noqa: E731
        # The reconciler paces a job by its processor time, which a garbage collection can stretch.
        with mock.patch.multiple(time, monotonic=self.time, thread_time=self.time, time=wall):
            super().run_forever()
