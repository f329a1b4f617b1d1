"""Choosing the number of processes for `mps_ready(..., num_envs=n, processes=...)`, and making an env in each.

The main process steps some of the Gymnasium envs, and child processes, the *helpers*, step the rest. A helper imports
the env's module afresh, so it may build a different env: for example, if the program has changed a variable of that
module. A *trial*, which is a short seeded run here and in a helper, checks for that before the batch is made. This
module imports no PyTorch, because helpers import it to unpickle an `EnvMaker`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
import pickle
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import load_env_creator

from .helper import Helper
from .spaces import readable_by_torchrl
from .trial import draw_actions, run_trial, seeded_global_generators, trials_agree

_SYSCTL = "/usr/sbin/sysctl"
# If a process simulates for less than this in a step, its messages cost more time than it saves.
_SECONDS_WORTH_A_PROCESS = 150e-6
_TIMED_STEPS = 20


class EnvMaker:
    """Makes envs like `example`, by calling `function` or, if that is `None`, from the id of `example`.

    It keeps the env's entry from Gymnasium's registry and registers that again where it is called, because a helper
    lacks the ids that the program has registered.
    """

    def __init__(self, function: Callable[[], Any] | None, example: Any) -> None:
        spec = example.unwrapped.spec
        self._make = function or functools.partial(gymnasium.make, spec.id, disable_env_checker=True, **spec.kwargs)
        self._registration: Any = gymnasium.registry.get(spec.id) if spec else None
        if self._registration and isinstance(self._registration.entry_point, str):
            # A name such as "__main__:Game" means nothing in a helper, whereas the class itself can be pickled.
            creator: Any = load_env_creator(self._registration.entry_point)
            self._registration = dataclasses.replace(self._registration, entry_point=creator)

    def __call__(self) -> gymnasium.Env:
        if self._registration:
            gymnasium.registry.setdefault(self._registration.id, self._registration)
        return readable_by_torchrl(self._make())


def choose_processes(make: EnvMaker, example: gymnasium.Env, count: int, processes: int | str) -> int:
    """Return the number of processes for `count` envs, given the user's `processes`, which is a number or `"auto"`.

    If helpers might build different envs, a number above 1 is refused, and `"auto"` falls back to one process.
    """
    is_auto = processes == "auto"
    wanted = min(fast_cores(), count, _worthwhile_processes(example, count)) if is_auto else int(processes)
    if wanted <= 1:
        return 1
    cause = _why_helpers_differ(make, example, needs_proof=is_auto)
    if cause is None:
        return wanted
    if not is_auto:
        raise ValueError(f"processes={processes} can't be kept: {cause}")
    logging.getLogger("mps_transforms").warning("processes='auto' uses one process: %s", cause)
    return 1


def _worthwhile_processes(env: gymnasium.Env, count: int) -> int:
    """Time a few steps of `env`, and return how many processes `count` such envs would keep busy."""
    seconds = []
    has_ended = True
    with seeded_global_generators():
        for _ in range(_TIMED_STEPS):
            if has_ended:
                env.reset()
            action = env.action_space.sample()
            start = time.perf_counter()
            _, _, terminated, truncated, _ = env.step(action)
            seconds.append(time.perf_counter() - start)
            has_ended = terminated or truncated
    return int(statistics.median(seconds) * count / _SECONDS_WORTH_A_PROCESS)


def _why_helpers_differ(make: EnvMaker, example: gymnasium.Env, needs_proof: bool) -> str | None:
    """Run a trial. Return why helpers can't be trusted to build the envs, with a repair, or `None` if they can.

    An env that doesn't repeat itself under a seed can't be compared. It is trusted unless the caller `needs_proof`.
    """
    actions = draw_actions(example.action_space)
    try:
        request = cloudpickle.dumps(("trial", (make, actions)))
    except (TypeError, pickle.PicklingError) as error:
        return f"the env's function can't be sent to a helper ({error}). Let it make the env from plain values."
    with contextlib.closing(Helper("a helper")) as helper:
        helper.ask(request)
        local_result = run_trial(make, actions)
        is_repeatable = trials_agree(local_result, run_trial(make, actions))
        try:
            helper_result = helper.answer()
        except Exception as error:
            return f"a helper fails to make the env ({type(error).__name__}: {error}). Use processes=1."
    if is_repeatable and not trials_agree(local_result, helper_result):
        return (
            "a helper builds another env than this process does, since the same seed and actions give other results. "
            "A helper imports the env's module afresh, so pass settings as arguments and not as module variables."
        )
    # If two envs of this process differ, `make` may have state. Its pickle has then changed since it was first called.
    if not is_repeatable and request != cloudpickle.dumps(("trial", (make, actions))):
        return (
            "the env's function keeps state between its calls, such as a counter, and each helper would start from "
            "the same state. Make all envs alike, and give each its own setting with env.map_simulators."
        )
    if not is_repeatable and needs_proof:
        return (
            "the env doesn't repeat itself under a seed, so a helper's env can't be checked. "
            "Draw random numbers from self.np_random, or give processes= a number."
        )
    return None


@functools.cache
def fast_cores() -> int:
    """Count the cores that helpers may use. A helper on an efficiency core would delay the others at each step."""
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
