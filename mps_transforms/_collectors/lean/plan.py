"""Planning the lean path, which is the collector's fast loop, for an env and a policy.

A *plan* has two functions that the loop calls at each step: one for the policy and one for the env. Both work on plain
dicts of NumPy arrays. Within them, *stock* code (unmodified TorchRL or PyTorch) is replaced by a NumPy equivalent, or
by a *recording* of its tensor operations. The *simulator* is the innermost env, under all transforms. A *source* is
an object that steps and resets on such dicts. If no plan is possible, TorchRL's own loop runs.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn
from torchrl.data import NonTensor, Stacked, StackedComposite
from torchrl.envs import EnvBase, SerialEnv, TransformedEnv

from ... import _upstream
from ..._changes import Watch
from ..._envs.stepping import overrides
from ..._transfer.layers import STEP_METHODS, unwrap
from ..._transfer.users_code import is_stock, is_stock_pytorch
from ..._transforms.norm import normalisers
from .loop import EnvStep, LeanEnvStep, StockEnvStep
from .parts import Parts, Recordings
from .policy import PolicyStep, policy_step
from .settings import GLOBAL_HOOKS
from .sources import GymSource, SerialSource, Source, TensorDictSource
from .transforms import TransformedSource
from .values import DONE_FLAGS, Unsupported

_UNWATCHED_ATTRIBUTES = ("_original_containers", "latest")
"""Bookkeeping of this package's `ActingEnv` and `ObservationNorm`, which changes in every batch and affects no plan."""


class Plan(NamedTuple):
    """What the loop calls at each step. It is valid only while the env and the policy aren't edited."""

    env: EnvStep
    policy: PolicyStep
    parts: Parts  # Notes on how each simulator, transform and module is run.


def make_plan(env: EnvBase, policy: Any, recordings: Recordings | None = None) -> Plan | Unsupported:
    """Make a plan, or return the reason why none is possible. This steps nothing, and changes neither argument.

    `recordings` is the collector's cache of recordings. Without it nothing is recorded, which is enough for `describe`.
    """
    if not is_stock_pytorch():  # A patched PyTorch function would run twice under the recorder.
        recordings = None
    if recordings is not None:
        recordings.start_plan()
    fallback_reason = _why_frames_cannot_be_stacked(env)
    if fallback_reason is not None:
        return fallback_reason
    parts = Parts(recordings)
    try:
        env_step: EnvStep = LeanEnvStep(env, _source_of(env, parts))
    except Unsupported as reason:
        env_step = StockEnvStep(env)
        parts = Parts(recordings)  # This drops the notes of the failed attempt.
        parts.called_names.append(f"the whole env, because {reason}")
    return Plan(env_step, policy_step(policy, env.batch_size, parts), parts)


def describe(result: Plan | Unsupported) -> str:
    """Say which loop a result of `make_plan` leads to, and why. The text completes "The collector takes ..."."""
    if isinstance(result, Unsupported):
        return f"TorchRL's loop, not the lean path, because {result}"
    names = dict.fromkeys(result.parts.called_names)  # This removes duplicates and keeps the order.
    if not names:
        return "the lean path"
    return f"the lean path, which calls these parts as they are, with no speed-up: {'; '.join(names)}"


class Planner:
    """Keeps a collector's plan from batch to batch, as long as nothing that the plan was made from has changed."""

    def __init__(self) -> None:
        self._recordings = Recordings()
        self._plan: Plan | None = None
        self._made_for: list[Any] = []
        self._watch = Watch()

    def plan(self, env: Any, policy: Any) -> Plan | Unsupported:
        """Return the plan for the next batch. `env` is the collector's own, whose last transform is a device cast."""
        # The cast's record of the simulator's keys and dtypes. The cast replaces it whenever the env's specs change.
        simulator_side = env.transform.cast.crossing.simulator
        made_for = [id(env), id(policy), simulator_side]
        if self._plan is not None and made_for == self._made_for and self._is_valid(self._plan):
            self._recordings.request_checks()
            return self._plan
        self._plan = None
        result = make_plan(env, policy, self._recordings)
        if isinstance(result, Plan):
            self._made_for = made_for
            self._watch = _watch_for(env, policy)
            self._plan = result
        return result

    def _is_valid(self, kept: Plan) -> bool:
        if not (self._watch.is_unchanged() and self._recordings.library_watch.is_unchanged()):
            return False
        return all(settings.is_unchanged_since_last_batch() for settings in kept.parts.settings)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickle as an empty planner, since a plan consists of closures."""
        return type(self), ()


def _watch_for(env: EnvBase, policy: Any) -> Watch:
    """Watch all that `make_plan` reads of each module in `env` and `policy`: its attributes, hooks and classes."""
    modules = _modules_of(env)
    if isinstance(policy, nn.Module):
        modules += policy.modules()
    watch = Watch()
    watch.add_objects([*modules, *GLOBAL_HOOKS])
    classes: set[type] = set()
    for module in modules:
        classes.update(type(module).__mro__)
        attributes = [value for name, value in vars(module).items() if name not in _UNWATCHED_ATTRIBUTES]
        watch.add_objects(value for value in attributes if isinstance(value, dict | list))
    watch.add_objects(classes - {object})
    # The NumPy equivalent of an `ObservationNorm` reads the memory of its statistics, so new memory needs a new plan.
    statistics = []
    for norm in normalisers(modules):
        if norm.initialized:
            statistics += [norm.loc, norm.scale]
    watch.add_reading(lambda: [tensor.data_ptr() for tensor in statistics])
    return watch


def _modules_of(env: EnvBase) -> list[Any]:
    """List the modules in `env`, and also those in the sub-envs of a `SerialEnv`, which `env.modules()` misses."""
    modules = list(env.modules())
    for module in env.modules():
        if type(module) is SerialEnv:
            for sub_env in _upstream.sub_envs_of(module):
                modules += _modules_of(sub_env)
    return modules


def _source_of(env: EnvBase, parts: Parts) -> Source:
    """Build a source that does what `env` does. Raise `Unsupported` if the env must do its own stepping."""
    simulator, transforms = unwrap(env)
    _check_steps_as_usual(env, simulator)
    source: Source
    try:
        if type(simulator) is SerialEnv:
            source = SerialSource(simulator, lambda sub_env: _source_of(sub_env, parts))
        else:
            source = GymSource(simulator)
            parts.helpers += source.helpers
    except Unsupported as reason:
        source = TensorDictSource(simulator, parts, str(reason))
    return TransformedSource(source, transforms, parts, simulator.device)


def _check_steps_as_usual(env: EnvBase, simulator: EnvBase) -> None:
    """Raise `Unsupported` if stepping `env` involves more than its simulator, its transforms and root done flags."""
    if env is not simulator and not (is_stock(env) and is_stock(env.transform)):
        raise Unsupported("one of its methods has been replaced")
    if "done" not in env.done_keys or not set(env.done_keys) <= set(DONE_FLAGS):
        raise Unsupported(f"its done keys are {env.done_keys}")
    if env.batch_size != simulator.batch_size or _acts_between_steps(env) or _acts_between_steps(simulator):
        raise Unsupported("it changes its batch size, resets itself, or is compiled")
    for name in sorted(STEP_METHODS):
        if overrides(simulator, name):
            raise Unsupported(f"the {type(simulator).__name__} has a {name} method of its own")


def _acts_between_steps(env: EnvBase) -> bool:
    """Whether `env` has hooks that run after a step, resets itself, or has a compiled `step_and_maybe_reset`."""
    # The hooks of a `TransformedEnv` come from its transforms, which `TransformedSource` checks one by one.
    if not isinstance(env, TransformedEnv) and env._post_step_mdp_hooks is not None:
        return True
    # TorchRL sets these attributes only on the envs to which they apply.
    return bool(vars(env).get("_torchrl_native_autoreset") or vars(env).get("_compiled_step_and_maybe_reset"))


def _why_frames_cannot_be_stacked(env: EnvBase) -> Unsupported | None:
    """Return a reason if some entry of the env's data isn't a tensor of a fixed shape, and otherwise `None`."""
    specs = [env.output_spec, env.input_spec]
    while specs:
        spec = specs.pop(0)
        if isinstance(spec, Stacked | StackedComposite):
            return Unsupported("the sub-envs or agents have different specs")
        if isinstance(spec, NonTensor) or -1 in spec.shape:  # TorchRL marks a size that varies with -1.
            return Unsupported("the env has text, or a shape that varies")
        if hasattr(spec, "values"):
            specs += [child for child in spec.values() if child is not None]
    return None
