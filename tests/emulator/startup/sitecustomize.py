"""Python runs this as it starts, wherever `session.environment` has put this folder on its path."""

import os
import sys

if "EMULATED_CAPABILITY" in os.environ:
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    from emulator import session

    sys.path.pop()
    session.join()
