"""From an env and a policy to what the lean loop calls, or to the reason why TorchRL's loop must run."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from tensordict import NestedKey
from torchrl.envs import EnvBase, SerialEnv

from .._transfer.layers import unwrap
from .._transfer.users_code import is_stock, is_stock_pytorch
from .loop import steers_the_env
from .recording import Recordings
from .sources import Serial, Single
from .stack import Source, Stack
from .steps import Step, step_of
from .values import Unsupported


class Plan(NamedTuple):
    """It holds the settings of the moment, so each batch has a new one."""

    env: Source
    policy: Step


def plan(
    env: EnvBase, policy: Any, outputs: Iterable[NestedKey], recordings: Recordings | None = None
) -> Plan | Unsupported:
    """How to take a batch with `policy`, which writes `outputs`. It steps and changes nothing."""
    records = recordings if is_stock_pytorch() else None
    if records is not None:
        records.start_batch()

    def source_of(env: EnvBase) -> Source:
        simulator, transforms = unwrap(env)
        if env is not simulator and not (is_stock(env) and is_stock(env.transform)):
            raise Unsupported("a method of the env has been replaced")
        if any(not isinstance(key, str) for key in env.done_keys):
            raise Unsupported(f"the env has the flags {env.done_keys}")
        source = Serial(simulator, source_of) if type(simulator) is SerialEnv else Single(simulator)
        return Stack(source, transforms, records)

    try:
        if ahead := [key for key in outputs if steers_the_env(key)]:
            raise Unsupported(f"the policy writes {ahead[0]!r}")
        return Plan(source_of(env), step_of(policy, env.batch_size, records))
    except Unsupported as reason:
        return reason


def describe(found: Plan | Unsupported) -> str:
    """Which path is taken, and why."""
    return "the lean path" if isinstance(found, Plan) else f"TorchRL's loop, not the lean path, because {found}"
