"""`SafeDeviceCast` and `KeyedDeviceCast`: the one point where data crosses between simulator and device."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, Self

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary
from torchrl.data import Composite, NonTensor, TensorSpec
from torchrl.envs import Transform

from .. import _upstream
from .._transfer.devices import CPU, DeviceLike, is_on_device, resolve_device
from .._transfer.tensors import NARROW, check_size, may_be_infinite, move, narrow
from .._transfer.trees import (
    Path,
    flat_entries,
    key_of,
    map_spec,
    path_of,
    spec_keys,
    tensor_leaves,
    unknown_key,
    with_leaves,
)
from .simulator_side import SimulatorSide, env_of, flatten


class DeviceCast(Transform):
    """What the two casts share. They differ in `_crosses`, which picks the leaves that move."""

    invertible = True
    enable_inv_on_reset = True

    # Worked out from the env when first needed, and forgotten when the env changes.
    _simulator_side: SimulatorSide | None
    _followed: bool | None
    _data_device: torch.device | None
    _sources: WeakTensorKeyDictionary  # For each leaf that crossed since the last action: its version and its source.

    def __init__(self, device: DeviceLike | None, keys: Sequence[NestedKey] = ()) -> None:
        super().__init__(in_keys=list(keys), out_keys=list(keys))
        self.device = resolve_device(device)
        self._warned: set[NestedKey] = set()
        self._forget()

    def _crosses(self, path: Path) -> bool:
        raise NotImplementedError

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return a narrowed and moved copy of `tensordict`, which is left as it was."""
        if isinstance(tensordict, Tensor):  # A replay buffer of plain tensors.
            return self._send({("data",): tensordict}, self._crosses)["data",]
        return with_leaves(tensordict, self._send(tensor_leaves(tensordict), self._crosses), self._data_device)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        stays = not self._moves() and next_tensordict.device == self._data_device
        if not stays or (entries := flat_entries(next_tensordict)) is None:
            return self._to_device(next_tensordict, self._crosses)
        for name, tensor in entries.items():
            if tensor.dtype in NARROW:
                entries[name] = self._narrow((name,), tensor)
        return _upstream.unchecked_tensordict(next_tensordict, entries, self._data_device)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        if self._is_followed():
            # Compose hands each transform the simulator's input, which those after the cast need on the device.
            _upstream.overwrite(tensordict, self._to_device(tensordict, self._crosses_as_input))
        return self._call(next_tensordict)

    _reset = _step

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        side = self._side()
        if side is None:  # In a replay buffer, what is written is left alone.
            return tensordict
        skips = "_step" in tensordict  # A member that skips a step answers with its last outputs.
        if not (self._moves() or side.widens or skips) and tensordict.device in (side.device, side.home, None):
            return tensordict
        leaves = tensor_leaves(tensordict)
        # The actor may write into one action buffer through `.data`, which no version counter sees.
        fetched = self._fetch(leaves, side.home, stale=side.action_keys)
        restored = {path: side.restore(path, tensor, skips) for path, tensor in fetched.items()}
        return with_leaves(tensordict, restored, side.device)

    def _reset_env_preprocess(self, tensordict: TensorDictBase | None) -> TensorDictBase | None:
        side = self._side()
        if side is None or tensordict is None:
            return tensordict
        tensordict = self._inv_call(tensordict)
        return tensordict if tensordict.is_empty() else self._start_counters(tensordict)

    def _start_counters(self, data: TensorDictBase) -> TensorDictBase:
        side = self._side()
        return data if side is None or not self._moves() else side.start_counters(data)

    def _to_device(self, data: TensorDictBase, crosses: Callable[[Path], bool]) -> TensorDictBase:
        """As `forward`, and remember each leaf's source, so that the way back needn't download it."""
        return with_leaves(data, self._send(tensor_leaves(data), crosses, remember=True), self._data_device)

    def _to_host(self, data: TensorDictBase) -> TensorDictBase:
        """`data` on the CPU, in the dtypes that it has."""
        return with_leaves(data, self._fetch(tensor_leaves(data), CPU), None)

    def _send(
        self, leaves: dict[Path, Tensor], crosses: Callable[[Path], bool], remember: bool = False
    ) -> dict[Path, Tensor]:
        crossing = []
        for path, tensor in leaves.items():
            if tensor.device != self.device and crosses(path):
                check_size(key_of(path), tensor, self.device)
                crossing.append(path)
            if tensor.dtype in NARROW:
                leaves[path] = self._narrow(path, tensor)
        if crossing:
            sources = [leaves[path] for path in crossing]
            for path, source, tensor in zip(crossing, sources, move(sources, self.device), strict=True):
                leaves[path] = tensor
                if remember:
                    self._remember(tensor, source)
        return leaves

    def _fetch(
        self, leaves: dict[Path, Tensor], home: torch.device, stale: Iterable[NestedKey] | None = None
    ) -> dict[Path, Tensor]:
        """`leaves` at `home`. Given `stale`, a step begins: those keys are read again, and earlier steps forgotten."""
        known = self._sources
        if stale is not None and any(key_of(path) in stale for path in leaves):
            self._sources = WeakTensorKeyDictionary()
        fetched, missing = dict(leaves), []
        for path, tensor in leaves.items():
            if tensor.device == home:
                continue
            version, source = known.get(tensor, (None, None))
            usable = source is not None and source.device == home and version == _upstream.version(tensor)
            if usable and not tensor.requires_grad and key_of(path) not in (stale or ()):
                fetched[path] = source
            else:
                missing.append(path)
        fetched.update(zip(missing, move([leaves[path] for path in missing], home), strict=True))
        for path, tensor in leaves.items():
            if fetched[path] is not tensor:
                self._remember(tensor, fetched[path])
        return fetched

    def _remember(self, tensor: Tensor, source: Tensor) -> None:
        if (version := _upstream.version(tensor)) is not None and not tensor.requires_grad:
            self._sources[tensor] = (version, source)

    def _narrow(self, path: Path, tensor: Tensor) -> Tensor:
        narrowed = narrow(tensor)
        if may_be_infinite(narrowed) and key_of(path) not in self._warned and (narrowed.isinf() > tensor.isinf()).any():
            self._warned.add(key_of(path))
            warnings.warn(
                f"{key_of(path)!r} holds finite {tensor.dtype} values that are infinite in {narrowed.dtype}. "
                "Scale it before the cast, for example with mps_ready(env, normalize=True).",
                RuntimeWarning,
                stacklevel=2,
            )
        return narrowed

    def _crosses_as_input(self, path: Path) -> bool:
        side = self._side()
        return self._crosses(path) or (side is not None and key_of(path) in side.action_keys)

    def _side(self) -> SimulatorSide | None:
        if self._simulator_side is None and env_of(self) is not None:
            self._simulator_side = SimulatorSide(self.parent)
        return self._simulator_side

    def _moves(self) -> bool:
        """Whether the simulator is somewhere else than the device."""
        side = self._side()
        return side is None or self.device != side.home

    def _is_followed(self) -> bool:
        if self._followed is None:
            stack = [] if env_of(self) is None else flatten(self.container.transform)
            followers = stack[stack.index(self) + 1 :] if self in stack else []
            if self._data_device is not None:
                for transform in followers:  # TransformedEnv has put the whole stack on the simulator's device.
                    transform.to(self.device)
            self._followed = bool(followers)
        return self._followed

    def _forget(self) -> None:
        self._simulator_side = self._followed = None
        self._sources = WeakTensorKeyDictionary()
        self._data_device = self.transform_env_device(None)

    def empty_cache(self) -> None:
        super().empty_cache()
        self._forget()

    def reset_parent(self) -> None:
        super().reset_parent()
        self._forget()

    def clone(self) -> Self:
        copy = super().clone()
        copy._forget()
        return copy

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_simulator_side": None, "_sources": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget()

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        return self._cast_spec(input_spec, lambda path: path[0] == "full_action_spec" or self._crosses(path[1:]))

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        self._is_followed()
        return self._cast_spec(output_spec, lambda path: self._crosses(path[1:]))

    def transform_observation_spec(self, observation_spec: TensorSpec) -> TensorSpec:
        return self._cast_spec(observation_spec, self._crosses)

    transform_reward_spec = transform_done_spec = transform_state_spec = transform_observation_spec

    def transform_action_spec(self, action_spec: TensorSpec) -> TensorSpec:
        return self._cast_spec(action_spec, lambda path: True)

    def _cast_spec(self, spec: TensorSpec, crosses: Callable[[Path], bool]) -> Any:
        def cast(path: Path, leaf: TensorSpec) -> TensorSpec:
            leaf = leaf.to(NARROW[leaf.dtype]) if leaf.dtype in NARROW else leaf.clone()
            if not crosses(path):
                return leaf
            if not isinstance(leaf, NonTensor):
                check_size(key_of(path), torch.Size(leaf.shape), self.device)
            return leaf.to(self.device)

        return map_spec(spec, cast, self._data_device)

    def init_stats(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} has no statistics. On an env from mps_ready, env.init_stats(...) finds the "
            "normalisers wherever they are."
        )


class SafeDeviceCast(DeviceCast):
    """Narrow float64 and complex128 to float32 and complex64, then move everything to `device`.

    In an env, the simulator gets actions and state back on its own device and in its own dtype. In a replay buffer,
    samples are moved and what is written is left alone.

    Args:
        device: Where the data goes. `None` means `mps`, else `cuda`, else the CPU.
    """

    def __init__(self, device: DeviceLike | None = None) -> None:
        super().__init__(device)

    def _crosses(self, path: Path) -> bool:
        return True

    def transform_env_device(self, device: torch.device | None) -> torch.device:
        return self.device

    def __repr__(self) -> str:
        return f"{type(self).__name__}(device={self.device})"


class KeyedDeviceCast(DeviceCast):
    """Narrow everything, move only `keys` to `device`, and bring the action back.

    Args:
        device: Where the policy is. `None` means `mps`, else `cuda`, else the CPU.
        keys: The policy's inputs. A key that names a group moves all of it.
    """

    def __init__(self, device: DeviceLike | None, keys: NestedKey | Iterable[NestedKey]) -> None:
        super().__init__(device, as_keys(keys))
        self._paths = [path_of(key) for key in self.in_keys]
        self._merged_on_host = False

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

    def _crosses(self, path: Path) -> bool:
        names = path_of(key_of(path))
        return any(names[: len(prefix)] == prefix for prefix in self._paths)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return a narrowed copy of `tensordict` with `keys` on the device."""
        self._check_keys(list(tensordict.keys(True)) + [key_of(path) for path in tensor_leaves(tensordict)])
        return super().forward(tensordict)

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        side = self._side()
        if not self._merged_on_host and side and self._moves() and is_partial(tensordict, side.reset_keys):
            raise RuntimeError(
                "Only some members of this batched env are resetting, and TorchRL can't merge them with leaves on "
                f"two devices. Build the env with mps_ready(env, keys={self.in_keys}), and don't wrap it again."
            )
        return super()._reset(tensordict, tensordict_reset)

    def transform_env_device(self, device: torch.device | None) -> None:
        return None  # A tensordict with a device would pull every leaf onto it.

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        inputs = () if env_of(self) is None else self.parent.input_spec.values()
        self._check_keys(spec_keys(*output_spec.values(), *inputs))
        return super().transform_output_spec(output_spec)

    def _check_keys(self, known: list[NestedKey]) -> None:
        for path in self._paths:
            if not any(path_of(key)[: len(path)] == path for key in known):
                raise unknown_key(type(self).__name__, key_of(path), known)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(device={self.device}, keys={self.in_keys})"


def as_keys(keys: NestedKey | Iterable[NestedKey]) -> list[NestedKey]:
    """One key or several, as a list. As in TorchRL, a tuple of names is one nested key."""
    single = isinstance(keys, str) or (isinstance(keys, tuple) and keys and all(isinstance(key, str) for key in keys))
    try:
        listed = [unravel_key(key) for key in ([keys] if single else keys)]
    except (RuntimeError, TypeError):
        listed = [()]
    if () in listed:
        raise TypeError(f"Expected keys such as ['observation'] or [('agents', 'observation')], got {keys!r}.")
    return list(dict.fromkeys(listed))


def device_of(policy: object) -> torch.device | None:
    """The device of a module's weights: an accelerator if any of them is on one."""
    tensors = [*policy.parameters(), *policy.buffers()] if isinstance(policy, nn.Module) else []
    return next((tensor.device for tensor in tensors if is_on_device(tensor)), CPU if tensors else None)


def is_partial(data: TensorDictBase, reset_keys: Iterable[NestedKey]) -> bool:
    """Whether the reset masks in `data` leave any member running."""
    return any(mask is not None and not mask.all() for mask in (data.get(key, None) for key in reset_keys))
