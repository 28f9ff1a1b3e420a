"""Runs the supervisor. It is started in isolated mode, so the job's environment has no effect."""

import os
import sys

sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))

from paceline.supervisor.main import main

main()
