"""How a `ReadyEnv` steps and resets: as a `TransformedEnv` does, with fewer waits."""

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
from .._transforms.calibration import action_masks, simulator_draws
from .._transforms.running import one_set_of_statistics
from .pipeline import Pipeline

# Closing a `ParallelEnv` that is still open when the program ends.


_registered: weakref.WeakSet[ParallelEnv] = weakref.WeakSet()


def close_at_exit(simulator: EnvBase) -> None:
    """If `simulator` is a `ParallelEnv`, close it before Python waits for its workers, which would never end.

    A stock collector closes its env when it is dropped, whereas this package's collectors leave it open. Garbage
    collection can't be relied on to close it: TorchRL keeps the `ImportError` of an optional library in a global, and
    that error's traceback holds the first env that the program has built.
    """
    if isinstance(simulator, ParallelEnv) and simulator not in _registered:
        _registered.add(simulator)
        # A finaliser with a priority runs just before that wait. Unlike `atexit`, it runs in worker processes too.
        Finalize(simulator, _close, args=(weakref.ref(simulator),), exitpriority=0)


def _close(reference: weakref.ref[ParallelEnv]) -> None:
    simulator = reference()
    if simulator is not None:
        with contextlib.suppress(OSError, EOFError, RuntimeError):  # Ctrl-C has ended the workers already.
            simulator.close(raise_if_closed=False)


# The user's own `step` and `reset` on an env. TorchRL's wrappers go past both, straight to `_step` and `_reset`.


_entered: list[tuple[int, Any]] = []  # An override may call an env that wraps its own.


def overrides(env: EnvBase, name: str) -> bool:
    """Whether the method `name` of `env` is the user's. A patch of `EnvBase` itself runs for the wrapper already."""
    return _next_override(env, name) is not None


def call(env: EnvBase, name: str, *args: Any, **kwargs: Any) -> Any:
    """The result of that method, where `env` has its data."""
    entry = id(env), (method := _next_override(env, name))
    try:
        _entered.append(entry)
        result = method(*args, **kwargs)
    finally:
        _entered[:] = [each for each in _entered if each is not entry]
    return downloaded(result) if data_device_of(env) == CPU else result


def _next_override(env: EnvBase, name: str) -> Any:
    found = [vars(env)[name]] if name in vars(env) else []
    if (method := getattr(type(env), name)) is not getattr(EnvBase, name) and is_users(method):
        found.append(method.__get__(env))
    return next((each for each in found if (id(env), each) not in _entered), None)


@contextlib.contextmanager
def diverted(env: EnvBase, name: str, entrance: Callable[..., TensorDictBase]) -> Iterator[None]:
    """Within the block, the next call of the private method for `name` goes to `entrance`."""
    own, private = vars(env), f"_{name}"
    earlier = {private: own[private]} if private in own else {}

    def restore() -> None:
        own.pop(private, None)
        own.update(earlier)

    def once(*args: Any, **kwargs: Any) -> TensorDictBase:
        restore()
        return entrance(*args, **kwargs)

    try:
        own[private] = once
        yield
    finally:
        restore()


class CastEnv(TransformedEnv):
    """A `TransformedEnv` whose stack holds a cast."""

    is_plain_wrapper = True

    def __init__(self, base_env: EnvBase, stack: Pipeline) -> None:
        super().__init__(base_env, stack)
        # Every step reads these a dozen times, and Module.__getattr__ is slow.
        self.__dict__.update(base_env=self.base_env, _transform=self.transform)
        close_at_exit(layers(base_env)[-1])

    def _make_input_spec(self) -> Composite:
        spec = super()._make_input_spec()
        synced_specs_of(self.base_env).add(labelled_leaves(self, spec["full_action_spec"]))
        return spec

    def empty_cache(self) -> None:
        if _upstream.has_input_spec(self):  # The next spec must have the edits to this one.
            synced_specs_of(self).sync(on_device=False)
        super().empty_cache()

    def follow_action_spec(self) -> None:
        """Take the mask and the bounds of this moment, also from a spec that the simulator has only just been given."""
        synced_specs_of(self).sync(on_device=self.transform.cast.device != CPU)

    def _overrides(self, name: str) -> bool:
        return self.transform.enters_publicly and overrides(self.base_env, name)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self._overrides("step"):
            return super()._step(tensordict)

        def step(given: TensorDictBase) -> TensorDictBase:
            stepped = call(self.base_env, "step", given.copy())
            before, after = tensor_leaves(given), tensor_leaves(stepped.exclude("next"))
            written = stepped.select(*(key_of(path) for path in after if after[path] is not before.get(path)))
            tensordict.update(self.transform.cast.crossing.to_device(written, also=self.action_keys))
            return stepped.get("next")

        with diverted(self.base_env, "step", step):
            return super()._step(tensordict)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        if not self._overrides("reset"):
            return super()._reset(tensordict, **kwargs)

        def reset(given: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
            return call(self.base_env, "reset", *([] if given is None else [given.copy()]), **kwargs)

        with diverted(self.base_env, "reset", reset):
            return super()._reset(tensordict, **kwargs)

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        self.follow_action_spec()
        if type(self.base_env).rand_action is EnvBase.rand_action:
            return super().rand_action(tensordict)
        if not simulator_draws(self):
            for mask in action_masks(self):  # A stateless simulator may be asked about any position.
                if tensordict is not None and mask.in_keys[1] in tensordict:
                    mask._call(tensordict)
            return EnvBase.rand_action(self, tensordict)
        # The simulator has its own rule, such as legal moves only, and needs its own data for it.
        cast = self.transform.cast
        data = cast.parent.rand_action(None if tensordict is None else cast.inv(tensordict))
        actions = cast.crossing.to_device(data.select(*self.action_keys), also=spec_keys(self.full_action_spec))
        return actions if tensordict is None else tensordict.update(actions)

    def fake_tensordict(self) -> TensorDictBase:
        fake = super().fake_tensordict()
        # A stock collector uploads this without blocking, and then drops it.
        if self.transform.cast.device.type == "mps":
            keep_until_wait(leaf for leaf in tensor_leaves(fake).values() if leaf.is_cpu)
        return fake

    def rollout(self, *args: Any, **kwargs: Any) -> TensorDictBase:
        on_two_devices = self.device is None and self.transform.cast.crossing.spans
        if kwargs.get("break_when_all_done") and self.batch_size and on_two_devices:
            raise ValueError(
                "break_when_all_done=True pads all leaves with one mask, so they must be on one device. "
                "Build the env without keys=, or pass break_when_any_done=False."
            )
        synced_specs_of(self).add_copies_in(args[1] if len(args) > 1 else kwargs.get("policy"), self)
        self.follow_action_spec()
        with one_set_of_statistics(list(self.transform)):
            return super().rollout(*args, **kwargs)

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        crossing = self.transform.cast.crossing
        if self._overrides("step_and_maybe_reset") and len(self.transform) == 1:  # It leaves no room for transforms.
            both = call(self.base_env, "step_and_maybe_reset", self.transform.inv(tensordict))
            return tensordict.update(crossing.to_device(both[0], self.action_keys)), crossing.from_simulator(both[1])
        with self.undisturbed(tensordict) as placed:
            return super().step_and_maybe_reset(placed)

    @contextlib.contextmanager
    def undisturbed(self, tensordict: TensorDictBase) -> Iterator[TensorDictBase]:
        """A block for a step and its reset, between which the user has no hand on the data. It yields the input."""
        crossing = self.transform.cast.crossing
        if tensordict.device is None and crossing.data_device is not None:
            tensordict = crossing.send(tensordict)  # TorchRL's own `to` would wait, even with nothing to move.
        try:
            crossing.undisturbed = True
            yield tensordict
        finally:
            crossing.undisturbed = False

    # TorchRL decides on resets by reading flags, and merges a partial reset with one mask for all leaves. Both
    # happen here on the CPU, from the leaves' remembered sources: no waits, and leaves may be on two devices.

    def any_done(self, tensordict: TensorDictBase) -> bool:
        crossing = self.transform.cast.crossing
        if not crossing.spans:
            done = tensordict.get("done", None)
            quiet = self._simple_done and done is not None and done.numel() == 1 and not done.item()
            return False if quiet else super().any_done(tensordict)
        flags = crossing.to_cpu(tensordict.select(*self.done_keys, strict=False), crossing.undisturbed)
        if not super().any_done(flags):
            return False
        tensordict.update(crossing.to_device(flags.select(*self.reset_keys, strict=False)))
        return True

    def reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        crossing = self.transform.cast.crossing
        try:
            crossing.merges_resets = True
            return super().reset(tensordict, **kwargs)
        except RuntimeError as error:
            if isinstance(self.base_env, AsyncEnvPool):
                error.add_note("An AsyncEnvPool can't reset single members under a transform. Use ParallelEnv.")
            raise
        finally:
            crossing.merges_resets = False

    def _reset_proc_data(self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase) -> TensorDictBase:
        crossing = self.transform.cast.crossing
        if not crossing.spans:
            return super()._reset_proc_data(tensordict, tensordict_reset)
        fresh = crossing.to_cpu(tensordict_reset, untouched=True)
        if tensordict is None:
            super()._reset_proc_data(None, fresh)
            return tensordict_reset
        running = crossing.to_cpu(tensordict, crossing.undisturbed)
        partial = is_partial(running, self.reset_keys)
        merged = super()._reset_proc_data(running, fresh)
        if partial:
            leaves = [*tensor_leaves(tensordict).items(), *tensor_leaves(tensordict_reset).items()]
            on_device = {key_of(path) for path, tensor in leaves if tensor.device == crossing.device}
            tensordict_reset = crossing.to_device(merged, also=on_device)
        return tensordict.update(tensordict_reset, update_batch_size=True).exclude(*self.reset_keys, inplace=True)
