"""`processes=`: a `SerialEnv` whose members' simulators are shared among several processes."""

from __future__ import annotations

import functools
import os
import pickle
import re
import subprocess
import sys
import time
from numbers import Integral
from typing import Any

import torch
from torchrl.envs import GymWrapper, SerialEnv

from .. import _upstream
from . import gymnasium_envs
from .blocks import Blocks

_WORTH_A_PROCESS = 150e-6  # Seconds of simulation in a step. With less, the messages cost more than they save.
_TRIAL_STEPS = 20
_SYSCTL = "/usr/sbin/sysctl"


def check_processes(processes: Any, count: Any) -> None:
    is_number = isinstance(processes, Integral) and not isinstance(processes, bool)
    if processes != "auto" and not (
        is_number and 1 <= processes <= max(count if isinstance(count, Integral) else 1, 1)
    ):
        raise ValueError(
            f"processes={processes!r} must be 'auto', or a whole number from 1 to num_envs, which is {count}."
        )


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


def threads_beside(helpers: int) -> int:
    """How many threads PyTorch may have. They spin between operations, and would take the cores of the `helpers`."""
    return max(1, min(torch.get_num_threads(), fast_cores() - helpers))


def spread(batch: SerialEnv, source: Any, processes: int | str) -> None:
    """Have `batch`, which hasn't started, make its members from `source` in so many processes."""
    import gymnasium

    from .members import Maker, Member
    from .spaces import readable

    is_id, count = isinstance(source, str), batch.num_workers
    made = gymnasium_envs.from_id(source.strip()) if is_id else source()
    try:
        if not isinstance(example := _upstream.wrapped(made) if is_id else made, gymnasium.Env):
            raise TypeError(f"a helper imports no TorchRL, and the function gives a {type(made).__name__}")
        example = readable(example)
        wanted = min(fast_cores(), count, _worthwhile(example, count)) if processes == "auto" else int(processes)
        blocks = Blocks(Maker(None if is_id else source, example), count, max(wanted, 1))
    except (TypeError, pickle.PicklingError) as error:
        if processes == "auto":
            return
        raise ValueError(
            f"processes={processes} can't be kept: {error}. Pass an id, or a function that makes a Gymnasium env "
            "from plain values, and give the transforms to mps_ready."
        ) from error
    finally:
        made.close()
    if wanted > 1:
        batch.create_env_fn = [functools.partial(GymWrapper, Member(blocks, index, example)) for index in range(count)]


def _worthwhile(env: Any, count: int) -> int:
    """How many processes `count` such envs would keep busy. The batch is the same for any number."""
    seconds, has_ended = [], True
    for _ in range(_TRIAL_STEPS):
        if has_ended:
            env.reset()
        action, start = env.action_space.sample(), time.perf_counter()
        has_ended = any(env.step(action)[2:4])
        seconds.append(time.perf_counter() - start)
    return int(sorted(seconds)[_TRIAL_STEPS // 2] * count / _WORTH_A_PROCESS)
