"""Starts the local controller in the background, unless one is running.

Standard output stays open until a controller serves. Any text on it says why none can start.
"""

import gc
import os
import sys

from paceline.backends.standalone.lock import acquire
from paceline.errors import PacelineError
from paceline.home import Home


def _main() -> None:
    if os.fork():
        os._exit(0)  # the controller must outlive the command that has started it
    os.umask(0o077)
    home = Home()
    held = acquire(home)
    if held is None:
        return
    with open(home.controller_log, "ab") as log:
        os.dup2(log.fileno(), 2)
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "1"  # looking for them reads every installed package
    gc.disable()  # until it serves; imports make nothing to collect
    # Only now, so that a process that loses the lock does not wait for the imports.
    from paceline.backends.standalone.daemon import serve

    serve(home, held, on_ready=lambda: os.dup2(2, 1))


try:
    _main()
except (PacelineError, OSError) as error:
    sys.stdout.write(str(error))
    sys.exit(1)
