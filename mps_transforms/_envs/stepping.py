"""`CastEnv`: how an env from `mps_ready` steps and resets. It gives a `TransformedEnv`'s results, with fewer waits.

A *wait* is a GPU synchronisation, and *stock* means unmodified TorchRL. The *simulator* is `base_env`, and usually runs
on the CPU. The *cast* is the transform that converts float64 to float32 and uploads the data. Its `crossing` has:

- `to_device(data, also=keys)`, which uploads every key, or with `mps_ready(keys=...)` only those and the `also` keys.
- `to_cpu(data, untouched)`, which downloads. If `untouched` promises that nobody has edited `data` since its upload,
  the tensors' *CPU sources*, from which they were uploaded, are returned instead, with no wait.
- `changes_device`, which is true if the simulator and the env's output are on different devices.

Each wrapper of an env has its own copy of the action spec. `synced_specs_of(env)` is the registry of those copies, and
its `sync` passes the latest mask or bounds on to all of them, or with `on_device=False` only to the copies on the CPU.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.util import Finalize
from typing import Any

from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import AsyncEnvPool, EnvBase, ParallelEnv, TransformedEnv

from .. import _upstream
from .._transfer.action_specs import labelled_leaves, synced_specs_of
from .._transfer.devices import CPU
from .._transfer.layers import layers
from .._transfer.paths import key_of
from .._transfer.simulator_side import data_device_of, is_partial
from .._transfer.tensors import keep_until_wait
from .._transfer.trees import downloaded, spec_keys, tensor_leaves
from .._transfer.users_code import is_users
from .._transforms.calibration import action_masks, uses_own_rand_action
from .._transforms.running import paused_statistics
from .pipeline import Pipeline

# Each override that is running, with the id of its env. An override may step a wrapper of its own env, and that nested
# step must not enter the override again.
_running_overrides: list[tuple[int, Any]] = []

_will_close_at_exit: weakref.WeakSet[ParallelEnv] = weakref.WeakSet()


class CastEnv(TransformedEnv):
    """A `TransformedEnv` whose transforms include a cast.

    A stock `TransformedEnv` calls its simulator's `_step` and `_reset`, and so skips a `step` or a `reset` that the
    user has overridden. A simulator that came to `mps_ready` with no wrapper did run those overrides, and must go on
    doing so. For such a simulator, `mps_ready` sets the flag `transform.enters_publicly`, and this class calls them.
    """

    is_plain_wrapper = True  # Lets a later `mps_ready` split this subclass into its simulator and its transforms.

    def __init__(self, base_env: EnvBase, stack: Pipeline) -> None:
        super().__init__(base_env, stack)
        # Every step reads these two submodules a dozen times. In `__dict__` they avoid the slow `Module.__getattr__`.
        self.__dict__.update(base_env=self.base_env, _transform=self.transform)
        innermost_env = layers(base_env)[-1]
        _close_at_exit(innermost_env)

    def _must_call_override(self, name: str) -> bool:
        return self.transform.enters_publicly and overrides(self.base_env, name)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self._must_call_override("step"):
            return super()._step(tensordict)

        def step_by_override(simulator_input: TensorDictBase) -> TensorDictBase:
            stepped = _call_override(self.base_env, "step", simulator_input.copy())
            # The override may have replaced entries of its input, such as the action. The caller must see those too.
            leaves_before = tensor_leaves(simulator_input)
            leaves_after = tensor_leaves(stepped.exclude("next"))
            replaced_keys = [key_of(path) for path, leaf in leaves_after.items() if leaf is not leaves_before.get(path)]
            replaced = stepped.select(*replaced_keys)
            tensordict.update(self.transform.cast.crossing.to_device(replaced, also=self.action_keys))
            return stepped.get("next")

        with _next_call_redirected(self.base_env, "_step", step_by_override):
            return super()._step(tensordict)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        if not self._must_call_override("reset"):
            return super()._reset(tensordict, **kwargs)

        def reset_by_override(simulator_input: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
            args = [] if simulator_input is None else [simulator_input.copy()]
            return _call_override(self.base_env, "reset", *args, **kwargs)

        with _next_call_redirected(self.base_env, "_reset", reset_by_override):
            return super()._reset(tensordict, **kwargs)

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        # Transforms can't run between the override's step and its reset, so call it only if the cast is the only one.
        if self._must_call_override("step_and_maybe_reset") and len(self.transform) == 1:
            crossing = self.transform.cast.crossing
            stepped, next_input = _call_override(self.base_env, "step_and_maybe_reset", self.transform.inv(tensordict))
            tensordict.update(crossing.to_device(stepped, also=self.action_keys))
            return tensordict, crossing.from_simulator(next_input)
        with self.untouched(tensordict) as step_input:
            return super().step_and_maybe_reset(step_input)

    @contextlib.contextmanager
    def untouched(self, tensordict: TensorDictBase) -> Iterator[TensorDictBase]:
        """Set `crossing.untouched` around one step and its reset, between which the user can't edit the data.

        Yields `tensordict` on the env's device, to be used as the step's input.
        """
        crossing = self.transform.cast.crossing
        if tensordict.device is None and crossing.data_device is not None:
            tensordict = crossing.send(tensordict)  # An upload. TorchRL's `to` would wait, even with nothing to move.
        try:
            crossing.untouched = True
            yield tensordict
        finally:
            crossing.untouched = False

    def any_done(self, tensordict: TensorDictBase) -> bool:
        """Do what TorchRL's method does, but read the done flags from their CPU sources, which avoids a wait."""
        crossing = self.transform.cast.crossing
        if not crossing.changes_device:
            # A shortcut for most steps of a single env. `_simple_done` is TorchRL's flag for no nested done keys.
            done = tensordict.get("done", None)
            if self._simple_done and done is not None and done.numel() == 1 and not done.item():
                return False
            return super().any_done(tensordict)
        flags = crossing.to_cpu(tensordict.select(*self.done_keys, strict=False), untouched=crossing.untouched)
        if not super().any_done(flags):
            return False
        reset_masks = flags.select(*self.reset_keys, strict=False)  # TorchRL's method has just written them.
        tensordict.update(crossing.to_device(reset_masks))
        return True

    def reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        crossing = self.transform.cast.crossing
        try:
            # With data on two devices, the cast refuses to reset only some sub-envs, since TorchRL can't merge their
            # frames with the others'. This flag lifts the refusal: `_reset_proc_data` below can.
            crossing.merges_resets = True
            return super().reset(tensordict, **kwargs)
        except RuntimeError as error:
            if isinstance(self.base_env, AsyncEnvPool):
                error.add_note("An AsyncEnvPool can't reset single sub-envs under a transform. Use ParallelEnv.")
            raise
        finally:
            crossing.merges_resets = False

    def _reset_proc_data(self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase) -> TensorDictBase:
        """Check a reset's output, and merge it with `tensordict`, which has the data of the sub-envs that go on.

        TorchRL's method reads flags, which would wait, and applies one mask to all leaves, which fails if they are on
        two devices. So it gets the leaves' CPU sources.
        """
        crossing = self.transform.cast.crossing
        if not crossing.changes_device:
            return super()._reset_proc_data(tensordict, tensordict_reset)
        reset_on_cpu = crossing.to_cpu(tensordict_reset, untouched=True)
        if tensordict is None:
            super()._reset_proc_data(None, reset_on_cpu)  # There is nothing to merge, so this only checks.
            return tensordict_reset
        input_on_cpu = crossing.to_cpu(tensordict, untouched=crossing.untouched)
        some_sub_envs_go_on = is_partial(input_on_cpu, self.reset_keys)  # Ask first: the merge removes the masks.
        merged = super()._reset_proc_data(input_on_cpu, reset_on_cpu)
        if some_sub_envs_go_on:  # Otherwise the merge equals `tensordict_reset`, which is on the device already.
            leaves = [*tensor_leaves(tensordict).items(), *tensor_leaves(tensordict_reset).items()]
            keys_on_device = {key_of(path) for path, leaf in leaves if leaf.device == crossing.device}
            tensordict_reset = crossing.to_device(merged, also=keys_on_device)
        return tensordict.update(tensordict_reset, update_batch_size=True).exclude(*self.reset_keys, inplace=True)

    def rollout(self, *args: Any, **kwargs: Any) -> TensorDictBase:
        on_two_devices = self.device is None and self.transform.cast.crossing.changes_device
        if kwargs.get("break_when_all_done") and self.batch_size and on_two_devices:
            raise ValueError(
                "break_when_all_done=True pads all leaves with one mask, so they must be on one device. "
                "Build the env without keys=, or pass break_when_any_done=False."
            )
        policy = args[1] if len(args) > 1 else kwargs.get("policy")  # The signature is `(max_steps, policy, ...)`.
        synced_specs_of(self).add_random_policy(policy, self)  # A `RandomPolicy` has its own copy of the action spec.
        self.sync_action_spec()
        with paused_statistics(list(self.transform)):  # Running normalisers update only after the rollout.
            return super().rollout(*args, **kwargs)

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        self.sync_action_spec()
        if type(self.base_env).rand_action is EnvBase.rand_action:
            return super().rand_action(tensordict)
        if uses_own_rand_action(self):
            # The simulator's `rand_action` has a rule, such as legal moves only, and needs the data on its own device.
            cast = self.transform.cast
            drawn = cast.parent.rand_action(None if tensordict is None else cast.inv(tensordict))
            actions = cast.crossing.to_device(drawn.select(*self.action_keys), also=spec_keys(self.full_action_spec))
            return actions if tensordict is None else tensordict.update(actions)
        # The override only delegates, as a wrapper's does, or it would ignore an `ActionMask`. So draw from the spec.
        for action_mask in action_masks(self):
            mask_key = action_mask.in_keys[1]  # TorchRL stores `[action_key, mask_key]`.
            if tensordict is not None and mask_key in tensordict:
                # Write this data's mask into the spec. With a stateless simulator, it may not be the last step's data.
                action_mask._call(tensordict)
        return EnvBase.rand_action(self, tensordict)

    def sync_action_spec(self) -> None:
        """Give every copy of the action spec the latest mask and bounds, also if the simulator has a new spec."""
        synced_specs_of(self).sync(on_device=self.transform.cast.device != CPU)

    def _make_input_spec(self) -> Composite:
        spec = super()._make_input_spec()
        # Register this new copy of the action spec. `labelled_leaves` pairs the spec of each action with a label, by
        # which the registry finds the other copies of that action.
        synced_specs_of(self.base_env).add(labelled_leaves(self, spec["full_action_spec"]))
        return spec

    def empty_cache(self) -> None:
        # The cached action spec is about to be dropped. Pass any edits of it on first, so that the next spec has them.
        if _upstream.has_input_spec(self):
            synced_specs_of(self).sync(on_device=False)
        super().empty_cache()

    def fake_tensordict(self) -> TensorDictBase:
        fake = super().fake_tensordict()
        # A stock collector uploads this data without blocking, and then drops it. On `mps`, such an upload reads the
        # CPU memory later, so the tensors must stay alive until the next wait.
        if self.transform.cast.device.type == "mps":
            keep_until_wait(leaf for leaf in tensor_leaves(fake).values() if leaf.is_cpu)
        return fake


def overrides(env: EnvBase, name: str) -> bool:
    """Whether the user has overridden the method `name` of `env`, with an override that is not running already."""
    return _next_override(env, name) is not None


def _next_override(env: EnvBase, name: str) -> Any:
    """Return the first override that is not running, or `None`. One set on the instance comes before the class's."""
    candidates = [vars(env)[name]] if name in vars(env) else []
    method = getattr(type(env), name)
    # A patch of `EnvBase` itself doesn't count: the wrapper inherits that patch, so it would run twice.
    if method is not getattr(EnvBase, name) and is_users(method):
        candidates.append(method.__get__(env))
    for override in candidates:
        if (id(env), override) not in _running_overrides:
            return override
    return None


def _call_override(env: EnvBase, name: str, *args: Any, **kwargs: Any) -> Any:
    override = _next_override(env, name)
    entry = (id(env), override)
    try:
        _running_overrides.append(entry)
        result = override(*args, **kwargs)
    finally:
        _running_overrides[:] = [other for other in _running_overrides if other is not entry]
    # The user's code may have put tensors on the GPU, but the transforms of a CPU simulator expect them on the CPU.
    return downloaded(result) if data_device_of(env) == CPU else result


@contextlib.contextmanager
def _next_call_redirected(env: EnvBase, name: str, replacement: Callable[..., TensorDictBase]) -> Iterator[None]:
    """Within the block, send the first call of the method `name` of `env` to `replacement`.

    Later calls reach the real method. So a wrapper's `_step` call can go to the user's `step`, which calls `_step`.
    """
    attributes = vars(env)
    earlier_patch = {name: attributes[name]} if name in attributes else {}

    def restore() -> None:
        attributes.pop(name, None)
        attributes.update(earlier_patch)

    def redirect(*args: Any, **kwargs: Any) -> TensorDictBase:
        restore()
        return replacement(*args, **kwargs)

    try:
        attributes[name] = redirect
        yield
    finally:
        restore()


def _close_at_exit(simulator: EnvBase) -> None:
    """If `simulator` is a `ParallelEnv`, close it before the exiting program joins its workers, which would hang.

    A stock collector closes its env when it is dropped, whereas this package's collectors leave it open. Garbage
    collection can't be relied on to close it: TorchRL keeps the `ImportError` of an optional library in a global, and
    that error's traceback refers to the first env that the program has built.
    """
    if isinstance(simulator, ParallelEnv) and simulator not in _will_close_at_exit:
        _will_close_at_exit.add(simulator)
        # A finaliser with a priority runs just before that join. Unlike `atexit`, it runs in worker processes too.
        Finalize(simulator, _close_if_alive, args=(weakref.ref(simulator),), exitpriority=0)


def _close_if_alive(reference: weakref.ref[ParallelEnv]) -> None:
    simulator = reference()
    if simulator is not None:
        with contextlib.suppress(OSError, EOFError, RuntimeError):  # Ctrl-C may have ended the workers already.
            simulator.close(raise_if_closed=False)
