"""Usage: standin.py DIRECTORY ARGUMENTS...  What a launcher runs in place of ssh.

It is started by path, in isolated mode, so that nothing in the job's environment can affect it.
"""

import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.normpath(os.path.join(os.path.abspath(__file__), *[os.pardir] * 4)))
    from paceline.supervisor.relay.client import main

    # A thread may still be waiting for input.
    os._exit(main(sys.argv[1], sys.argv[2:]))
