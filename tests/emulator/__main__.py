"""Runs Python on an emulated machine: python -m tests.emulator sm_90 script.py, or ... sm_90 -m tactica doctor."""

import subprocess
import sys

from . import Machine, environment

if len(sys.argv) < 3:
    sys.exit(__doc__)
try:
    machine = Machine.named(sys.argv[1])
except ValueError as error:
    sys.exit(str(error))
status = subprocess.call([sys.executable, *sys.argv[2:]], env=environment(machine))
sys.exit(status if status >= 0 else 128 - status)
