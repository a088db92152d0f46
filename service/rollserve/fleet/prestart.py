"""What each worker of a private Ray imports while it waits for its part.

Serve starts its processes one after another, and each would otherwise begin with these imports.
"""

import importlib
import os

from rollserve.fleet.local import HOME_VARIABLE

os.environ["HOME"] = os.environ[HOME_VARIABLE]  # First, since libraries look for their caches.
importlib.import_module("rollserve.fleet.app")
