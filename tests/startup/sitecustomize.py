"""Python runs this in each interpreter that a test starts: conftest.py puts it on the path.

Collecting garbage among torch's imports, and again at the exit, takes a third of a script's time.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
