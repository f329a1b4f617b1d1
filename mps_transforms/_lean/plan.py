"""From an env and a policy to what the lean loop calls, or to the reason why TorchRL's loop must run."""

from __future__ import annotations

from typing import Any, NamedTuple

from torchrl.data import NonTensor, Stacked, StackedComposite
from torchrl.envs import EnvBase, SerialEnv

from .. import _upstream
from .._builder.overrides import overrides
from .._transfer.layers import ENTRANCES, unwrap
from .._transfer.users_code import is_stock, is_stock_pytorch
from .advance import FLAGS, Advance, InParts, Whole
from .parts import Parts
from .recording import Recordings
from .sources import Called, Serial, Single
from .stack import Source, Stack
from .steps import Step, step_of
from .values import Unsupported


class Plan(NamedTuple):
    """What to call for each step. It holds the settings of its moment."""

    env: Advance
    policy: Step
    parts: Parts


def plan(env: EnvBase, policy: Any, recordings: Recordings | None = None) -> Plan | Unsupported:
    """How to take a batch with `policy`. It steps and changes nothing."""
    records = recordings if is_stock_pytorch() else None
    if records is not None:
        records.start_plan()
    if (obstacle := _without_columns(env)) is not None:
        return obstacle
    try:
        advance: Advance = InParts(env, _source_of(env, parts := Parts(records)))
    except Unsupported as doubt:
        advance, parts = Whole(env), Parts(records)
        parts.called.append(f"the whole env, because {doubt}")
    return Plan(advance, step_of(policy, env.batch_size, parts), parts)


def describe(found: Plan | Unsupported) -> str:
    """Which path is taken, and why."""
    if isinstance(found, Unsupported):
        return f"TorchRL's loop, not the lean path, because {found}"
    called = "; ".join(dict.fromkeys(found.parts.called))
    return "the lean path" + (called and f", which calls these as they are: {called}")


def _source_of(env: EnvBase, parts: Parts) -> Source:
    simulator, transforms = unwrap(env)
    if env is not simulator and not (is_stock(env) and is_stock(env.transform)):
        raise Unsupported("one of its methods has been replaced")
    if not (set(env.done_keys) <= set(FLAGS) and "done" in env.done_keys):
        raise Unsupported(f"it has the flags {env.done_keys}")
    if env.batch_size != simulator.batch_size or not (
        _upstream.steps_plainly(env) and _upstream.steps_plainly(simulator)
    ):
        raise Unsupported("it changes its batch size, resets itself, or is compiled")
    if own := [name for name in sorted(ENTRANCES) if overrides(simulator, name)]:
        raise Unsupported(f"the {type(simulator).__name__} has a {own[0]} of its own")
    try:
        is_serial = type(simulator) is SerialEnv
        source = Serial(simulator, lambda member: _source_of(member, parts)) if is_serial else Single(simulator)
    except Unsupported as reason:
        return Stack(Called(simulator, parts, str(reason)), transforms, parts, simulator.device)
    parts.helpers += source.helpers
    return Stack(source, transforms, parts, simulator.device)


def _without_columns(env: EnvBase) -> Unsupported | None:
    """What keeps the frames from being stacked, key by key."""
    specs = [env.output_spec, env.input_spec]
    for spec in specs:
        if isinstance(spec, Stacked | StackedComposite):
            return Unsupported("the env's members or agents are unlike")
        if isinstance(spec, NonTensor) or -1 in spec.shape:
            return Unsupported("the env has text, or a shape that varies")
        specs += filter(lambda each: each is not None, spec.values() if hasattr(spec, "values") else ())
    return None
