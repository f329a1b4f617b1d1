"""How many cores `processes="auto"` may use on a Mac. A shell script stands in for macOS's `sysctl`."""

import os
import sys

import pytest

from mps_transforms._simulators import processes as cores

pytestmark = pytest.mark.processes


def listing(levels):
    """What `sysctl hw` prints for `levels`, which maps the name of each performance level to its number of cores."""
    lines = ["hw.byteorder: 1234", "hw.optional.floatingpoint: 1"]
    for index, (name, count) in enumerate(levels.items()):
        for key in ("physicalcpu", "physicalcpu_max", "logicalcpu", "logicalcpu_max"):
            lines.append(f"hw.perflevel{index}.{key}: {count}")
        lines.append(f"hw.perflevel{index}.name: {name}")
    return "\n".join(lines)


@pytest.fixture
def fast_cores_on_a_mac(tmp_path, monkeypatch):
    """A function that counts the fast cores of a Mac whose `sysctl` runs `script`, or is missing if that is `None`."""

    def count(script, all_cores):
        sysctl = tmp_path / "sysctl"
        if script is not None:
            sysctl.write_text(f"#!/bin/sh\n{script}\n")
            sysctl.chmod(0o755)
        with monkeypatch.context() as mac:
            mac.setattr(sys, "platform", "darwin")
            mac.setattr(os, "cpu_count", lambda: all_cores)
            mac.setattr(cores, "_SYSCTL", str(sysctl))
            return cores.fast_cores.__wrapped__()  # This goes past the cache, which holds this machine's count.

    return count


@pytest.mark.parametrize(
    ("levels", "all_cores", "expected"),
    [
        pytest.param({"Super": 5, "Performance": 10}, 15, 15, id="M5 Pro"),
        pytest.param({"Performance": 4, "Efficiency": 4}, 8, 4, id="M1"),
        pytest.param({"Super": 2, "Performance": 4, "Efficiency": 6}, 12, 6, id="three levels"),
        pytest.param({"Standard": 3}, 3, 3, id="one level of another name"),
        pytest.param({}, 12, 12, id="no levels"),
    ],
)
def test_all_cores_but_the_efficiency_cores_are_fast(fast_cores_on_a_mac, levels, all_cores, expected):
    assert fast_cores_on_a_mac(f"echo '{listing(levels)}'", all_cores) == expected


@pytest.mark.parametrize(
    "script", ["echo 'sysctl: Operation not permitted' >&2; exit 1", None], ids=["fails", "missing"]
)
@pytest.mark.parametrize(("all_cores", "expected"), [(10, 5), (1, 1), (None, 1)])
def test_without_sysctl_half_of_the_cores_are_used_in_silence(fast_cores_on_a_mac, script, all_cores, expected, capfd):
    assert fast_cores_on_a_mac(script, all_cores) == expected
    assert capfd.readouterr().err == ""
