"""The software device's self-test."""

import subprocess
import sys
from pathlib import Path

import pytest

HOME = Path(__file__).with_name("softmps")


@pytest.mark.software_device
@pytest.mark.processes
def test_the_software_device_keeps_its_rules():
    # In its own process: the cases race, fork and use threads on purpose, and a fault may corrupt the heap.
    result = subprocess.run([HOME / "run", sys.executable, HOME / "selftest.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith("softmps: all rules hold\n")
