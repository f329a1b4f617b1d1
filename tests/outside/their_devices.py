"""A pytest plugin for TorchRL's own tests: it keeps those that take a device, and gives them the one to try."""

import json
import os
import re
from collections import defaultdict

import pytest
import torch
import torchrl.testing
import torchrl.testing.utils

from mps_transforms import install

WAY, OUTCOMES, EACH = os.environ["ORACLE_WAY"], os.environ["ORACLE_OUTCOMES"], int(os.environ["ORACLE_EACH"])
DEVICE = torch.device("cpu" if WAY == "cpu" else "mps:0")
LEFT_OUT = re.compile(r"(?i)\bray|_ray|rpc|distributed|remote|r3m|vip|vc1|tokenizer")  # Clusters and downloads.

for module in (torchrl.testing, torchrl.testing.utils):
    module.get_default_devices = module.get_available_devices = lambda: [DEVICE]
if WAY == "run":
    install()


def pytest_collection_modifyitems(items):
    """Of a function with many cases, `EACH` that are evenly spread."""
    functions = defaultdict(list)
    for item in items:
        given = getattr(getattr(item, "callspec", None), "params", {}).values()
        if any(each is DEVICE for each in given) and not LEFT_OUT.search(item.nodeid):
            functions[item.nodeid.partition("[")[0]].append(item)
    items[:] = [item for cases in functions.values() for item in cases[:: -(-len(cases) // EACH)]]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.when == "call" or not report.passed:
        error = call.excinfo
        own = [each for each in error.traceback if each.path == item.path] if error else []
        entry = {"test": item.nodeid, "outcome": report.outcome, "error": error and error.exconly()[:400]}
        entry["line"] = own and f"{own[-1].lineno + 1}: {' '.join(str(own[-1].statement).split())[:200]}"
        entry["inside"] = error and f"{error.traceback[-1].path}:{error.traceback[-1].lineno + 1}"
        with open(OUTCOMES, "a") as file:
            print(json.dumps(entry), file=file)
    return report
