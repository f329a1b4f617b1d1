"""How many cores there are for helpers. This imports no PyTorch."""

from __future__ import annotations

import functools
import os
import re
import subprocess
import sys

_SYSCTL = "/usr/sbin/sysctl"


@functools.cache
def fast_cores() -> int:
    """Count the cores that helpers may use. A helper on an efficiency core would hold up the others at each step."""
    if sys.platform == "darwin":
        return _fast_cores_of_a_mac()
    return len(os.sched_getaffinity(0))


def _fast_cores_of_a_mac() -> int:
    """Count all cores but the efficiency cores.

    macOS groups the cores into performance levels, and more than one level can be fast. An M5 Pro has five "Super"
    cores at level 0 and ten "Performance" cores at level 1, so a level is judged by its name and not by its number.
    """
    all_cores = os.cpu_count() or 1
    try:
        listing = subprocess.check_output([_SYSCTL, "hw"], stderr=subprocess.DEVNULL, text=True, errors="replace")
    except (OSError, subprocess.CalledProcessError):
        # A sandbox can forbid sysctl. Some of the cores may be efficiency cores, so use only half of them.
        return max(1, all_cores // 2)
    count = 0
    for level, cores in re.findall(r"^(hw\.perflevel\d+)\.logicalcpu: (\d+)$", listing, re.MULTILINE):
        if f"{level}.name: Efficiency" not in listing:
            count += int(cores)
    # A Mac that lists no levels, such as an Intel Mac or a virtual machine, has only one kind of core.
    return count or all_cores
