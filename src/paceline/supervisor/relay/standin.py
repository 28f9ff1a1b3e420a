"""Runs in place of ssh in a launcher. Usage: standin.py HOST_TABLE ARGUMENTS...

This shim is started in isolated mode, so that the job's environment cannot affect it. The file's
path must not change; see `paths.py`.
"""

import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.normpath(os.path.join(os.path.abspath(__file__), *[os.pardir] * 4)))
    from paceline.supervisor.relay.client import main

    # A thread may still be waiting for input.
    os._exit(main(sys.argv[1], sys.argv[2:]))
