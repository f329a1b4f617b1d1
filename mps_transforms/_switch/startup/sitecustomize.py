"""Python imports this as it starts, in a process that a program under the switch has started."""

import importlib.machinery
import importlib.util
import os
import sys

sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]

# Python would have imported this one, had ours not come first.
if (hidden := importlib.machinery.PathFinder.find_spec("sitecustomize")) is not None and hidden.loader is not None:
    sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(hidden)
    hidden.loader.exec_module(module)

if sys.version_info >= (3, 11) and importlib.util.find_spec("mps_transforms") is not None:
    importlib.import_module("mps_transforms._switch.start").start_as_a_child()
