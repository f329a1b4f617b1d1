"""The two *casts*, `SafeDeviceCast` and `KeyedDeviceCast`: transforms that narrow data and then move it to a device.

To *narrow* is to convert float64 and complex128, which `mps` lacks, to float32 and complex64. The *simulator* is
all that comes before a cast in its env: the base env and the earlier transforms, normally on the CPU. A cast uploads
the simulator's outputs, and downloads its inputs (actions and state) into the dtypes that the simulator expects.
A `Crossing` does that copying, and the base class `DeviceCast` connects TorchRL's transform methods to it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.data import Composite, TensorSpec
from torchrl.envs import Transform

from .._transfer.action_specs import SyncedSpecs, synced_specs_of
from .._transfer.crossing import Crossing
from .._transfer.devices import CPU, DeviceLike, available_device, device_of, resolve_device
from .._transfer.paths import Path, is_under, key_of
from .._transfer.simulator_side import SimulatorSide, is_partial
from .._transfer.specs import cast_spec
from .._transfer.trees import as_keys, spec_keys, tensor_leaves, unknown_key, with_leaves
from .norm import last_normaliser
from .stack import env_of, transforms_after, transforms_before


class DeviceCast(Transform):
    # These two have TorchRL run a cast's inverse, the download, on the input of a step and of a reset.
    invertible = True
    enable_inv_on_reset = True

    # These three are worked out from the env when first needed, and forgotten when the env changes.
    _attached: bool  # Whether the crossing has been given the simulator's specs.
    _synced_specs: SyncedSpecs | None
    _followed: bool | None  # Whether other transforms come after this cast. `None` until that has been looked up.

    def __init__(self, device: DeviceLike | None, keys: Sequence[NestedKey] = ()) -> None:
        super().__init__(in_keys=list(keys), out_keys=list(keys))
        self.device = resolve_device(device)
        self._make_crossing()

    @property
    def crossing(self) -> Crossing:
        """The `Crossing`. Its `simulator` has the simulator's keys, dtypes and device, or is `None` outside an env."""
        if not self._attached and env_of(self) is not None:
            simulator = self.parent
            self._set_up_later_transforms()
            # Normally only the keys that the simulator reads are downloaded, and the rest come from cached CPU copies.
            # Later transforms may edit any entry on the device, so `reads_all` then has every key downloaded.
            self._crossing.attach(SimulatorSide(simulator, reads_all=bool(self._followed)))
            self._attached = True
        return self._crossing

    @property
    def synced_specs(self) -> SyncedSpecs:
        """The registry of the action spec's copies, one in each env wrapper. It keeps their masks and bounds equal."""
        if self._synced_specs is None:
            env = env_of(self)
            self._synced_specs = SyncedSpecs() if env is None else synced_specs_of(env)
        return self._synced_specs

    def init_stats(self, *args: Any, **kwargs: Any) -> None:
        """Calibrate the last normaliser before this cast.

        Programs write `env.transform[-1].init_stats(...)`, which must go on working once a cast has been appended.
        """
        last_normaliser(transforms_before(self), self).init_stats(*args, **kwargs)

    # Uploading.

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return a narrowed and moved copy of `tensordict`, which is left as it was."""
        if isinstance(tensordict, Tensor):  # A replay buffer of plain tensors passes a tensor.
            return self._crossing.send(TensorDict(data=tensordict))["data"]
        return self._crossing.send(tensordict)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self.crossing.from_simulator(next_tensordict)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._upload(tensordict, next_tensordict, reset_masks={})

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        simulator = self.crossing.simulator
        reset_keys = () if simulator is None else simulator.reset_keys
        reset_masks = {key: tensordict[key] for key in reset_keys if key in tensordict}
        return self._upload(tensordict, tensordict_reset, reset_masks)

    def _reset_on_native_autoreset(self, tensordict: TensorDictBase, following: TensorDictBase) -> TensorDictBase:
        """Upload `following`, the first frame after a reset that the simulator has done by itself."""
        return self._call(following)

    def _upload(
        self, inputs: TensorDictBase, outputs: TensorDictBase, reset_masks: dict[NestedKey, Tensor]
    ) -> TensorDictBase:
        """Return the `outputs` of a step or a reset on the device. `inputs` is what the simulator was given."""
        crossing = self.crossing
        # The simulator may have changed its action mask. `on_device` updates the specs on the GPU as well as the CPU's.
        self.synced_specs.sync(on_device=self.device != CPU)
        if self._followed and crossing.simulator is not None:
            # Compose hands the same `inputs` to every transform, and those after the cast need it on the device.
            # `also` uploads the actions even if they aren't among the keys of a `KeyedDeviceCast`.
            _overwrite(inputs, crossing.to_device(inputs, also=crossing.simulator.action_keys))
        return crossing.from_simulator(outputs, reset_masks)

    # Downloading.

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        crossing = self.crossing
        # A "_step" mask lets sub-envs skip the step. TorchRL then copies their last outputs from this input,
        # so `outputs=True` converts those back to the simulator's dtypes too, and not only the actions and the state.
        may_skip_sub_envs = crossing.simulator is not None and "_step" in tensordict
        return crossing.to_simulator(tensordict, outputs=may_skip_sub_envs)

    def _reset_env_preprocess(self, tensordict: TensorDictBase | None) -> TensorDictBase | None:
        crossing = self.crossing
        simulator = crossing.simulator
        if simulator is None or tensordict is None:
            return tensordict
        # An env sets `crossing.untouched` when it resets right after its own step, since the user can't have edited
        # the data. The crossing then reuses the CPU tensors that it has just uploaded, which saves a download.
        tensordict = crossing.to_simulator(tensordict, untouched=crossing.untouched)
        if tensordict.device != simulator.device:
            # A batched env stacks this input with its own output, so set the same `device`. No tensor moves.
            tensordict = with_leaves(tensordict, tensor_leaves(tensordict), simulator.device)
        if not tensordict.is_empty():
            # Add any missing step count as a zero. A StepCounter would make it on the GPU, from the outer env's spec.
            crossing.start_counters(tensordict)
        return tensordict

    # Specs. `cast_spec` narrows every leaf of a spec, and moves each leaf whose path its last argument accepts.

    def transform_env_device(self, device: torch.device | None) -> torch.device | None:
        """Return the cast's device, or `None` if only some keys move, since the data then lies on two devices."""
        return self._crossing.data_device

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        return cast_spec(input_spec, self._crossing, self._moves_leaf_of_env_spec)

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        self._set_up_later_transforms()  # TorchRL asks them for their specs next, so they must be on the device.
        return cast_spec(output_spec, self._crossing, self._moves_leaf_of_env_spec)

    def transform_observation_spec(self, observation_spec: TensorSpec) -> TensorSpec:
        return cast_spec(observation_spec, self._crossing, self._crossing.moves)

    transform_reward_spec = transform_done_spec = transform_state_spec = transform_observation_spec

    def transform_action_spec(self, action_spec: TensorSpec) -> TensorSpec:
        return cast_spec(action_spec, self._crossing, lambda path: True)

    def _moves_leaf_of_env_spec(self, path: Path) -> bool:
        """Whether the leaf at `path`, such as `("full_observation_spec", "pixels")`, moves. Actions always do."""
        spec_name, key = path[0], path[1:]
        return spec_name == "full_action_spec" or self._crossing.moves(key)

    def _set_up_later_transforms(self) -> None:
        """Set `_followed`. If every key moves, put the later transforms on the device, as far as the next cast."""
        if self._followed is not None:
            return
        later = transforms_after(self)
        moves_every_key = self._crossing.data_device is not None
        if moves_every_key:
            for transform in later:  # TransformedEnv has put every transform on the simulator's device.
                if isinstance(transform, DeviceCast):
                    break
                transform.to(self.device)
        self._followed = bool(later)

    def _make_crossing(self) -> None:
        keys = self.in_keys if isinstance(self, KeyedDeviceCast) else None  # `None` means every key.
        self._crossing = Crossing(self.device, keys)
        self._forget_env()

    def _forget_env(self) -> None:
        self._attached = False
        self._synced_specs = None
        self._followed = None
        self._crossing.attach(None)

    def empty_cache(self) -> None:
        super().empty_cache()
        self._forget_env()

    def reset_parent(self) -> None:
        super().reset_parent()
        self._forget_env()

    def clone(self) -> Self:
        copy = super().clone()
        copy._make_crossing()
        return copy

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_crossing": None, "_synced_specs": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load a pickled cast. If this machine lacks the saved device, use the best device that it has."""
        super().__setstate__(state | {"device": available_device(state["device"])})
        self._make_crossing()


class SafeDeviceCast(DeviceCast):
    """Narrow float64 and complex128 to float32 and complex64, then move everything to `device`.

    In an env, the simulator gets actions and state back on its own device and in its own dtype. In a replay buffer,
    samples are moved, and what is written is downloaded to the CPU. The cast also works as a collector's `postproc`,
    and when it is called on a tensordict. Integers, booleans and non-tensor entries keep their type. The cast warns,
    once for each key, if narrowing makes a finite value infinite.

    Args:
        device: Where the data goes. `None` means `mps`, else `cuda`, else the CPU.

    Example:
        env = TransformedEnv(GymEnv("Hopper-v5"), SafeDeviceCast("mps"))
        print(env.reset()["observation"].dtype)  # torch.float32
    """

    __module__ = "mps_transforms"  # Pickles then name the public class, and survive a move of this file.

    def __init__(self, device: DeviceLike | None = None) -> None:
        super().__init__(device)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(device={self.device})"


class KeyedDeviceCast(DeviceCast):
    """Narrow every entry as `SafeDeviceCast` does, but move only `keys` to `device`. Actions go back to the simulator.

    Args:
        device: Where the policy is. `None` means `mps`, else `cuda`, else the CPU.
        keys: The policy's inputs. Keys can be nested, and a key that names a group moves the whole group.

    Example:
        env = TransformedEnv(GymEnv("Hopper-v5"), KeyedDeviceCast("mps", ["observation"]))
        data = env.reset()
        print(data["observation"].device, data["done"].device)  # mps:0 cpu
    """

    __module__ = "mps_transforms"  # Pickles then name the public class, and survive a move of this file.

    def __init__(self, device: DeviceLike | None, keys: NestedKey | Iterable[NestedKey]) -> None:
        super().__init__(device, as_keys(keys))

    @classmethod
    def for_policy(cls, policy: nn.Module) -> Self:
        """Make a cast that moves the `in_keys` of `policy` to the device of its weights."""
        if not hasattr(policy, "in_keys"):
            raise ValueError(
                f"{type(policy).__name__} has no in_keys. Wrap it in a TensorDictModule, "
                "or name the keys: KeyedDeviceCast(device, keys)."
            )
        device = device_of(policy)
        if device is None:
            raise ValueError("The policy has no weights to read a device from. Use KeyedDeviceCast(device, keys).")
        return cls(device, policy.in_keys)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return a narrowed copy of `tensordict` with `keys` on the device."""
        leaf_keys = [key_of(path) for path in tensor_leaves(tensordict)]  # A lazy stack's `keys` may omit some.
        self._check_keys([*leaf_keys, *tensordict.keys(include_nested=True)])
        return super().forward(tensordict)

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        """Refuse to reset only some sub-envs, unless the env can merge old and new frames that lie on two devices."""
        crossing = self.crossing
        simulator = crossing.simulator
        is_on_two_devices = crossing.changes_device
        env_can_merge = crossing.merges_resets  # An env from `mps_ready` sets this. A TransformedEnv doesn't.
        if simulator and is_on_two_devices and not env_can_merge and is_partial(tensordict, simulator.reset_keys):
            raise RuntimeError(
                "Only some sub-envs of this batched env are resetting, and TorchRL can't merge them with leaves on "
                f"two devices. Build the env with mps_ready(env, keys={self.in_keys}), and don't wrap it again."
            )
        return super()._reset(tensordict, tensordict_reset)

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        if self.in_keys:
            input_specs = () if env_of(self) is None else self.parent.input_spec.values()
            self._check_keys(spec_keys(*output_spec.values(), *input_specs))
        return super().transform_output_spec(output_spec)

    def transform_fake_tensordict(self, fake_tensordict: TensorDictBase) -> TensorDictBase:
        """Put each entry under `"next"` that isn't among `keys` on the simulator's device.

        An earlier transform may have derived such an entry from one of `keys`, whose fake value is on the device.
        """
        simulator = self.crossing.simulator
        if simulator is None:
            return fake_tensordict
        simulator_device = simulator.data_device
        outputs = fake_tensordict["next"]
        for path, leaf in tensor_leaves(outputs).items():
            if leaf.device != simulator_device and not self.crossing.moves(path):
                outputs.set(key_of(path), torch.zeros_like(leaf, device=simulator_device))
        return fake_tensordict

    def _check_keys(self, available: list[NestedKey]) -> None:
        """Raise if one of `in_keys` is neither among `available` nor a group that contains one of those."""
        for key in self.in_keys:
            if not any(is_under(candidate, key) for candidate in available):
                raise unknown_key(type(self).__name__, key, available)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(device={self.device}, keys={self.in_keys})"


def cast_to(device: DeviceLike | None, keys: NestedKey | Iterable[NestedKey] | None) -> DeviceCast:
    """Make the cast that moves `keys`, or everything if `keys` is `None`."""
    return SafeDeviceCast(device) if keys is None else KeyedDeviceCast(device, keys)


def _overwrite(data: TensorDictBase, source: TensorDictBase) -> None:
    """Give `data` the entries and the device of `source`, in place."""
    data.clear_device_().update(source)
    if source.device is not None:
        data._set_device(source.device)  # No public call sets a device without moving the leaves.
