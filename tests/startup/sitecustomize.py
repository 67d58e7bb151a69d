"""Python runs this as each child process of a test starts. `conftest.py` puts it on the path.

A short-lived child spends a quarter of its time on collecting garbage among the classes and
functions that it has imported, during the imports and again as it exits. So these are set aside.
Whatever a program makes while it runs is collected as usual.
"""

import gc
import sys


def set_imports_aside(phase, info):
    if phase != "start":
        return
    is_importing, frame = False, sys._getframe()
    while frame := frame.f_back:
        name = frame.f_code.co_name
        if name == "run" and frame.f_globals.get("__name__") == "trio._core._run":
            gc.callbacks.remove(set_imports_aside)
            return
        is_importing = is_importing or name == "_find_and_load"
    if is_importing:
        gc.freeze()


gc.callbacks.append(set_imports_aside)
