"""Started by path, in isolated mode, so that nothing in the job's environment can affect it."""

import os
import sys

sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))

from paceline.supervisor.main import main

main()
