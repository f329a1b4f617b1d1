"""`SafeDeviceCast` and `KeyedDeviceCast`: the one point where data crosses between simulator and device."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self

import torch
from tensordict import NestedKey, TensorDictBase
from torch import nn
from torchrl.data import Composite

from .._transfer.devices import DeviceLike, device_of
from .._transfer.trees import Path, as_keys, is_under, key_of, spec_keys, tensor_leaves, unknown_key
from .crossing import DeviceCast
from .simulator_side import is_partial
from .stack import env_of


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
        return any(is_under(path, key) for key in self.in_keys)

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
        for key in self.in_keys:
            if not any(is_under(leaf, key) for leaf in known):
                raise unknown_key(type(self).__name__, key, known)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(device={self.device}, keys={self.in_keys})"
