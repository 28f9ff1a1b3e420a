"""Locates the files that a supervisor starts or copies by path.

A running supervisor outlives an upgrade of the package, and then starts these files from the new
version. So BOOT, TRANSLATE, TORCH_STORE and the two shims must keep their paths, and must go on
understanding the supervisors of the last release. Pod specs name `__main__.py` by its path too.
"""

import os

SUPERVISOR_DIR = os.path.dirname(os.path.abspath(__file__))
PACKAGE_DIR = os.path.dirname(SUPERVISOR_DIR)

LAUNCHER_SHIM = f"{SUPERVISOR_DIR}/standin.py"
SSH_SHIM = f"{SUPERVISOR_DIR}/relay/standin.py"
BOOT = f"{SUPERVISOR_DIR}/inside/boot.py"
TRANSLATE = f"{SUPERVISOR_DIR}/inside/translate.py"
TORCH_STORE = f"{SUPERVISOR_DIR}/inside/torch_store.py"
STARTUP_FILES = f"{SUPERVISOR_DIR}/inside/startup"
