"""`SafeDeviceCast` and `KeyedDeviceCast`: a `Crossing` as a TorchRL transform."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.data import Composite, TensorSpec
from torchrl.envs import Transform

from .. import _upstream
from .._transfer.action_specs import SyncedSpecs, synced_specs_of
from .._transfer.crossing import Crossing
from .._transfer.devices import CPU, DeviceLike, available_device, device_of, resolve_device
from .._transfer.layers import flatten
from .._transfer.paths import is_under, key_of
from .._transfer.simulator_side import SimulatorSide, is_partial
from .._transfer.specs import cast_spec
from .._transfer.trees import as_keys, spec_keys, tensor_leaves, unknown_key, with_leaves
from .norm import last_normaliser
from .stack import env_of


class DeviceCast(Transform):
    """What the two casts share: when TorchRL's calls reach the crossing."""

    invertible = True
    enable_inv_on_reset = True

    # Worked out from the env when first needed, and forgotten when the env changes.
    _attached: bool
    _synced_specs: SyncedSpecs | None
    _followed: bool | None

    def __init__(self, device: DeviceLike | None, keys: Sequence[NestedKey] = ()) -> None:
        super().__init__(in_keys=list(keys), out_keys=list(keys))
        self.device = resolve_device(device)
        self._start_afresh()

    @property
    def crossing(self) -> Crossing:
        if not self._attached:
            if env_of(self) is not None:
                self._crossing.attach(SimulatorSide(self.parent, reads_all=self._is_followed()))
            self._attached = env_of(self) is not None
        return self._crossing

    @property
    def synced_specs(self) -> SyncedSpecs:
        """The copies of the action spec of this cast's env."""
        if self._synced_specs is None:
            self._synced_specs = SyncedSpecs() if (env := env_of(self)) is None else synced_specs_of(env)
        return self._synced_specs

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return a narrowed and moved copy of `tensordict`, which is left as it was."""
        if isinstance(tensordict, Tensor):  # A replay buffer of plain tensors.
            return self._crossing.send(TensorDict(data=tensordict))["data"]
        return self._crossing.send(tensordict)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self.crossing.from_simulator(next_tensordict)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._cross(tensordict, next_tensordict, {})

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        keys = side.reset_keys if (side := self.crossing.simulator) else ()
        return self._cross(tensordict, tensordict_reset, {key: tensordict[key] for key in keys if key in tensordict})

    def _cross(self, given: TensorDictBase, output: TensorDictBase, resets: dict[NestedKey, Tensor]) -> TensorDictBase:
        crossing = self.crossing
        self.synced_specs.sync(on_device=self.device != CPU)
        if self._followed and crossing.simulator is not None:
            # Compose hands each transform the simulator's input, which those after the cast need on the device.
            _upstream.overwrite(given, crossing.to_device(given, also=crossing.simulator.action_keys))
        return crossing.from_simulator(output, resets)

    def _reset_on_native_autoreset(self, tensordict: TensorDictBase, following: TensorDictBase) -> TensorDictBase:
        return self._call(following)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        crossing = self.crossing
        # A member that skips a step answers with its last outputs.
        return crossing.to_simulator(tensordict, outputs=crossing.simulator is not None and "_step" in tensordict)

    def _reset_env_preprocess(self, tensordict: TensorDictBase | None) -> TensorDictBase | None:
        crossing = self.crossing
        if (side := crossing.simulator) is None or tensordict is None:
            return tensordict
        tensordict = crossing.to_simulator(tensordict, untouched=crossing.undisturbed)
        if tensordict.device != side.device:  # A batched env stacks this with its own output, which must agree.
            tensordict = with_leaves(tensordict, tensor_leaves(tensordict), side.device)
        if not tensordict.is_empty():
            crossing.start_counters(tensordict)
        return tensordict

    def _is_followed(self) -> bool:
        if self._followed is None:
            stack = [] if env_of(self) is None else flatten(self.container.transform)
            followers = stack[stack.index(self) + 1 :] if self in stack else []
            if self._crossing.data_device is not None:
                # TransformedEnv has put the whole stack on the simulator's device.
                for transform in itertools.takewhile(lambda t: not isinstance(t, DeviceCast), followers):
                    transform.to(self.device)
            self._followed = bool(followers)
        return self._followed

    def _start_afresh(self) -> None:
        self._crossing = Crossing(self.device, self.in_keys if isinstance(self, KeyedDeviceCast) else None)
        self._forget()

    def _forget(self) -> None:
        self._attached, self._synced_specs, self._followed = False, None, None
        self._crossing.attach(None)

    def empty_cache(self) -> None:
        super().empty_cache()
        self._forget()

    def reset_parent(self) -> None:
        super().reset_parent()
        self._forget()

    def clone(self) -> Self:
        copy = super().clone()
        copy._start_afresh()
        return copy

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_crossing": None, "_synced_specs": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"device": available_device(state["device"])})
        self._start_afresh()

    def transform_env_device(self, device: torch.device | None) -> torch.device | None:
        return self._crossing.data_device

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        moves = self._crossing.moves
        return cast_spec(input_spec, self._crossing, lambda path: path[0] == "full_action_spec" or moves(path[1:]))

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        self._is_followed()
        return cast_spec(output_spec, self._crossing, lambda path: self._crossing.moves(path[1:]))

    def transform_observation_spec(self, observation_spec: TensorSpec) -> TensorSpec:
        return cast_spec(observation_spec, self._crossing, self._crossing.moves)

    transform_reward_spec = transform_done_spec = transform_state_spec = transform_observation_spec

    def transform_action_spec(self, action_spec: TensorSpec) -> TensorSpec:
        return cast_spec(action_spec, self._crossing, lambda path: True)

    def init_stats(self, *args: Any, **kwargs: Any) -> None:
        """Calibrate the last normaliser before this cast, which is what `env.transform[-1]` meant without it."""
        stack = [] if env_of(self) is None else flatten(self.container.transform)
        last_normaliser(stack[: stack.index(self)] if self in stack else [], self).init_stats(*args, **kwargs)


class SafeDeviceCast(DeviceCast):
    """Narrow float64 and complex128 to float32 and complex64, then move everything to `device`.

    In an env, the simulator gets actions and state back on its own device and in its own dtype. In a replay buffer,
    samples are moved, and what is written comes down to the CPU.

    Args:
        device: Where the data goes. `None` means `mps`, else `cuda`, else the CPU.
    """

    __module__ = "mps_transforms"  # Pickles then name the public class, and survive a move of this file.

    def __init__(self, device: DeviceLike | None = None) -> None:
        super().__init__(device)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(device={self.device})"


class KeyedDeviceCast(DeviceCast):
    """Narrow everything, move only `keys` to `device`, and bring the action back.

    Args:
        device: Where the policy is. `None` means `mps`, else `cuda`, else the CPU.
        keys: The policy's inputs. A key that names a group moves all of it.
    """

    __module__ = "mps_transforms"  # Pickles then name the public class, and survive a move of this file.

    def __init__(self, device: DeviceLike | None, keys: NestedKey | Iterable[NestedKey]) -> None:
        super().__init__(device, as_keys(keys))

    @classmethod
    def for_policy(cls, policy: nn.Module) -> Self:
        """A cast that moves the `in_keys` of `policy` to the device of its weights."""
        if not hasattr(policy, "in_keys"):
            raise ValueError(
                f"{type(policy).__name__} has no in_keys. Wrap it in a TensorDictModule, "
                "or name the keys: KeyedDeviceCast(device, keys)."
            )
        if (device := device_of(policy)) is None:
            raise ValueError("The policy has no weights to read a device from. Use KeyedDeviceCast(device, keys).")
        return cls(device, policy.in_keys)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return a narrowed copy of `tensordict` with `keys` on the device."""
        self._check_keys([*map(key_of, tensor_leaves(tensordict)), *tensordict.keys(True)])
        return super().forward(tensordict)

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        crossing = self.crossing
        side = crossing.simulator
        if side and crossing.spans and not crossing.merges_resets and is_partial(tensordict, side.reset_keys):
            raise RuntimeError(
                "Only some members of this batched env are resetting, and TorchRL can't merge them with leaves on "
                f"two devices. Build the env with mps_ready(env, keys={self.in_keys}), and don't wrap it again."
            )
        return super()._reset(tensordict, tensordict_reset)

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        if self.in_keys:
            inputs = () if env_of(self) is None else self.parent.input_spec.values()
            self._check_keys(spec_keys(*output_spec.values(), *inputs))
        return super().transform_output_spec(output_spec)

    def transform_fake_tensordict(self, fake_tensordict: TensorDictBase) -> TensorDictBase:
        """An earlier transform may have made a key that stays from one that moves."""
        if (side := self.crossing.simulator) is not None:
            for path, leaf in tensor_leaves(outcome := fake_tensordict["next"]).items():
                if leaf.device != side.home and not self.crossing.moves(path):
                    outcome.set(key_of(path), torch.zeros_like(leaf, device=side.home))
        return fake_tensordict

    def _check_keys(self, known: list[NestedKey]) -> None:
        for key in self.in_keys:
            if not any(is_under(leaf, key) for leaf in known):
                raise unknown_key(type(self).__name__, key, known)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(device={self.device}, keys={self.in_keys})"


def cast_to(device: DeviceLike | None, keys: NestedKey | Iterable[NestedKey] | None) -> DeviceCast:
    """The cast that moves `keys`, or everything."""
    return SafeDeviceCast(device) if keys is None else KeyedDeviceCast(device, keys)
