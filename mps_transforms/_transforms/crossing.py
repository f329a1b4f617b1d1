"""What a cast does with data and specs, on the way to the device and on the way back."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, Self

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from torchrl.data import Composite, NonTensor, TensorSpec
from torchrl.envs import Transform

from .. import _upstream
from .._transfer.devices import CPU, DeviceLike, resolve_device
from .._transfer.tensors import NARROW, check_size, may_be_infinite, move, narrow
from .._transfer.trees import Path, flat_entries, key_of, map_spec, tensor_leaves, with_leaves
from .masks import Masks, copy_mask
from .simulator_side import SimulatorSide
from .stack import env_of, flatten


class DeviceCast(Transform):
    """What the two casts share. They differ in `_crosses`, which picks the leaves that move."""

    invertible = True
    enable_inv_on_reset = True

    # Worked out from the env when first needed, and forgotten when the env changes.
    _simulator_side: SimulatorSide | None
    _masks: Masks | None
    _followed: bool | None
    _data_device: torch.device | None
    _sources: WeakTensorKeyDictionary  # For each leaf that crossed since the last action: versions, and its source.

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
        if self._masks is None:
            self._masks = Masks(env_of(self))
        self._masks.follow()
        if self._is_followed():
            # Compose hands each transform the simulator's input, which those after the cast need on the device.
            _upstream.overwrite(tensordict, self._to_device(tensordict, self._crosses_as_input))
        return self._call(next_tensordict)

    _reset = _step

    def _reset_on_native_autoreset(self, tensordict: TensorDictBase, following: TensorDictBase) -> TensorDictBase:
        return self._call(following)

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
        if tensordict.device != side.device:  # A batched env stacks this with its own output, which must agree.
            tensordict = with_leaves(tensordict, tensor_leaves(tensordict), side.device)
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

    def _to_simulator(self, data: TensorDictBase) -> TensorDictBase:
        """`data` where the simulator is, in the dtypes in which the simulator gives and takes it."""
        side = self._side()
        assert side is not None
        fetched = self._fetch(tensor_leaves(data), side.home)
        return with_leaves(data, {path: side.restore(path, leaf, True) for path, leaf in fetched.items()}, side.device)

    @torch.compiler.disable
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

    @torch.compiler.disable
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
            versions, source = known.get(tensor, (None, None))
            usable = source is not None and source.device == home and versions == _versions(tensor, source)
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
        if None not in (versions := _versions(tensor, source)) and not tensor.requires_grad:
            self._sources[tensor] = (versions, source)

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
                # TransformedEnv has put the whole stack on the simulator's device.
                for transform in itertools.takewhile(lambda t: not isinstance(t, DeviceCast), followers):
                    transform.to(self.device)
            self._followed = bool(followers)
        return self._followed

    def _forget(self) -> None:
        self._simulator_side = self._masks = self._followed = None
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
        return super().__getstate__() | {"_simulator_side": None, "_masks": None, "_sources": None}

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
            copy = leaf.to(NARROW[leaf.dtype]) if leaf.dtype in NARROW else leaf.clone()
            if crosses(path):
                if not isinstance(leaf, NonTensor):
                    check_size(key_of(path), torch.Size(leaf.shape), self.device)
                copy = copy.to(self.device)
            # A spec's `clone` and `to` drop its mask and its options, such as the one that keeps a dimension of 1.
            vars(copy).update({name: value for name, value in vars(leaf).items() if isinstance(value, bool | str)})
            if getattr(leaf, "mask", None) is not None:
                copy_mask(leaf, copy)
            return copy

        return map_spec(spec, cast, self._data_device)

    def init_stats(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} has no statistics. On an env from mps_ready, env.init_stats(...) finds the "
            "normalisers wherever they are."
        )


def _versions(tensor: Tensor, source: Tensor) -> tuple[int | None, int | None]:
    return _upstream.version(tensor), _upstream.version(source)
