"""From an env and a policy to what the lean loop calls, or to the reason why TorchRL's loop must run."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn
from torchrl.data import NonTensor, Stacked, StackedComposite
from torchrl.envs import EnvBase, SerialEnv

from ... import _upstream
from ..._changes import Watch
from ..._envs.stepping import overrides
from ..._transfer.layers import STEP_METHODS, unwrap
from ..._transfer.users_code import is_stock, is_stock_pytorch
from ..._transforms.norm import normalisers
from .loop import FLAGS, Advance, InParts, Whole
from .parts import Parts
from .recording import Recordings
from .settings import GLOBAL_HOOKS
from .sources import Called, Serial, Single
from .stack import Source, Stack
from .steps import Step, step_of
from .values import Unsupported

# A collector's plan, kept from batch to batch for as long as all that it was made from stays as it is.


_EACH_BATCH = ("_holders", "latest")  # What an acting env and a normaliser write anew, and no plan reads.


class Planner:
    """Keeps a collector's plan from batch to batch, as long as nothing that the plan was made from has changed."""

    def __init__(self) -> None:
        self._recordings = Recordings()
        self._plan: Plan | None = None
        self._made_for: list[Any] = []
        self._watch = Watch()

    def plan(self, env: Any, policy: Any) -> Plan | Unsupported:
        made_for = [id(env), id(policy), env.transform.cast.crossing.simulator]
        if self._plan is not None and made_for == self._made_for and self._is_valid(self._plan):
            self._recordings.doubt()
            return self._plan
        self._plan = None
        found = plan(env, policy, self._recordings)
        if isinstance(found, Plan):
            self._made_for = made_for
            self._watch = _watch_for(env, policy)
            self._plan = found
        return found

    def _is_valid(self, kept: Plan) -> bool:
        if not (self._watch.is_unchanged() and self._recordings.libraries.is_unchanged()):
            return False
        return all(settings.is_unchanged_since_last_batch() for settings in kept.parts.settings)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


def _modules_of(env: EnvBase) -> list[Any]:
    batches = [each for each in env.modules() if type(each) is SerialEnv]
    return [
        *env.modules(),
        *(it for each in batches for member in _upstream.members_of(each) for it in _modules_of(member)),
    ]


def _watch_for(env: EnvBase, policy: Any) -> Watch:
    """Watch all that `plan` reads of each module in `env` and `policy`: its attributes, its hooks and its classes."""
    modules = _modules_of(env)
    if isinstance(policy, nn.Module):
        modules += policy.modules()
    watch = Watch()
    watch.add_objects([*modules, *GLOBAL_HOOKS])
    watch.add_objects({base for module in modules for base in type(module).__mro__ if base is not object})
    for module in modules:
        attributes = [value for name, value in vars(module).items() if name not in _EACH_BATCH]
        watch.add_objects(value for value in attributes if isinstance(value, dict | list))
    # The NumPy equivalent of a normaliser reads the memory of its statistics, so new memory needs a new plan.
    calibrated = [norm for norm in normalisers(modules) if norm.initialized]
    statistics = [tensor for norm in calibrated for tensor in (norm.loc, norm.scale)]
    watch.add_reading(lambda: [tensor.data_ptr() for tensor in statistics])
    return watch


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
    if own := [name for name in sorted(STEP_METHODS) if overrides(simulator, name)]:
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
