"""Offloading a policy: moving it to the CPU for one batch, and restoring it to its device afterwards.

A policy that acts on the device makes Python wait for the GPU at every step. An offloaded policy waits once a batch,
to download its weights. It stays the same Python objects, so its counters, hooks and optimiser keep working: only each
tensor's `.data` points at a CPU copy, and each attribute such as `self.device` names the CPU.

A policy that can't be offloaded acts on the device, as in stock TorchRL. `fallback_reason` decides which ones do.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.distributed
from tensordict import TensorDictBase
from torch import Tensor, UntypedStorage, nn
from torchrl.envs import EnvBase

from .._changes import Watch
from .._objects import contents
from .._objects.code import names_in, strings_in, through_code, users_code_in, walk_into_envs
from .._objects.contents import Visit, walk
from .._objects.copies import is_compiled_for_the_device
from .._objects.mirror import Copy, Source
from .._objects.storages import bytes_of, download_bytes, is_dense, layout_of, view_of
from .._transfer.devices import CPU, is_accelerator, is_on_device, names_the_device
from .._transfer.layers import unwrap
from .._transfer.tensors import move


def fallback_reason(policy: Any, env: EnvBase, device: torch.device) -> str | None:
    """Say why `policy` must act on `device` in `env`, or return `None` if it can be offloaded. No code is run.

    The reason completes the sentence "The policy acts on the device, because ...".
    """
    inventory = _Inventory(policy)
    reason = inventory.reason_to_refuse()
    if reason is not None:
        return reason
    for visit in inventory.visits:
        if _cannot_be_moved(visit, device):
            return f"it has a {type(visit.value).__name__} on the device that can't be moved to the CPU"
    if _code_reaches(device, policy, inventory):
        return "its code reaches the device by its name, through a closure or through a global"
    simulator, transforms = unwrap(env)
    own_tensors = {id(tensor) for tensor in inventory.tensors}
    if own_tensors and any(id(visit.value) in own_tensors for visit in walk_into_envs([simulator, transforms])):
        return "the env uses the policy's network too"
    if shares_spec_with_simulator(policy, env):
        return "it shares its action spec with a simulator on the device, which needs that spec there"
    return None


def shares_spec_with_simulator(policy: Any, env: EnvBase) -> bool:
    """Tell whether the simulator in `env` is on a device, and `policy` contains the very same action spec."""
    simulator, _ = unwrap(env)
    if simulator.device in (None, CPU):
        return False
    spec_ids = {id(spec) for spec in simulator.full_action_spec.values(include_nested=True)}
    return contents.leads_to(policy, lambda value: id(value) in spec_ids)


def _code_reaches(device: torch.device, policy: Any, inventory: _Inventory) -> bool:
    """Tell whether the user's code in `policy` refers to something on `device` that an offload wouldn't move."""

    def is_moved_with_the_policy(value: Any) -> bool:
        return id(value) in inventory.ids and not isinstance(value, FunctionType | type)

    visits = list(walk(users_code_in(policy), also=through_code, skip=is_moved_with_the_policy))
    words: set[str] = set()
    for visit in visits:
        if isinstance(visit.value, FunctionType):
            words.update(names_in(visit.value), strings_in(visit.value))
    # Code that reads `args.noise` doesn't reach the device merely because `args.device` names it.
    return any(_is_on(visit.value, device) and not _is_unread_setting(visit, words) for visit in visits)


def _is_unread_setting(visit: Visit, words: set[str]) -> bool:
    """Tell whether `visit` found a device name under an attribute or key that isn't among the code's `words`."""
    if not isinstance(visit.value, str | torch.device) or visit.parent is None:
        return False
    if isinstance(visit.parent.value, FunctionType):  # It is a variable that the function reads.
        return False
    name = visit.name[0] if isinstance(visit.name, tuple) else visit.name  # A walk names a dict's item `(key,)`.
    return isinstance(name, str) and name not in words


def _cannot_be_moved(visit: Visit, device: torch.device) -> bool:
    """Tell whether a part of a policy ties the policy to `device` in a way that an offload can't undo."""
    value = visit.value
    if isinstance(value, Tensor):
        return is_on_device(value) and not is_dense(value.data)  # Such as a sparse, nested or quantised tensor.
    if isinstance(value, MethodType):  # As in `policy=env.rand_action`.
        return isinstance(value.__self__, EnvBase) and _is_on(value.__self__, device)
    # An offload rewrites a `torch.device` in an attribute or a dict, but not in a tuple or a list.
    is_in_a_sequence = type(visit.name) is int
    return type(value) is torch.device and is_in_a_sequence and _is_on(value, device)


def _is_on(value: Any, device: torch.device) -> bool:
    """Tell whether `value` is a tensor or an env on `device`, or is the name of that device."""
    if isinstance(value, Tensor | EnvBase):
        value = value.device
    return type(value) in (str, torch.device) and is_accelerator(value) and torch.device(value).type == device.type


class Offload:
    """Moves a policy to the CPU and back. After an interruption at any line, `restore` puts the policy right again."""

    def __init__(self) -> None:
        self._inventory: _Inventory | None = None  # It is kept between batches, while the policy's structure stays.
        self._offloaded: _Offloaded | None = None
        self._restoration: _Restoration | None = None

    def to_cpu(self, policy: Any) -> None:
        """Move `policy` to the CPU, with one GPU synchronisation. Do nothing if no part of it is on a device."""
        self.restore()
        if self._inventory is None or not self._inventory.is_current(policy):
            self._inventory = _Inventory(policy)
        reason = self._inventory.reason_to_refuse()
        if reason is not None:
            raise ValueError(
                f"The policy can't act on the CPU, because {reason}. Make a collector with act_on='device'. "
                "To compile a policy that acts on the CPU, pass the plain module and compile_policy=True."
            )
        if self._inventory.device is not None:
            self._offloaded = _Offloaded(self._inventory)
            self._offloaded.point_at_the_cpu()

    def restore(self) -> None:
        """Move the policy back to its device, with everything that has changed in it on the CPU."""
        if self._offloaded is not None:
            # Planning changes nothing in the policy, and applying a plan twice is harmless.
            if self._restoration is None:
                self._restoration = self._offloaded.plan_restoration()
            self._restoration.apply()
            self._offloaded = None
        self._restoration = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Leave out the cached inventory, which identifies objects by id, from a copy or a pickle."""
        return type(self), ()


class _Inventory:
    """Everything that a policy contains while it is on its device.

    Attributes:
        visits: A `Visit` for each object that the policy leads to: its `value`, and its `name` in its `parent`.
        ids: The id of each object in the policy.
        all_tensors: Its tensors on any device, the CPU included.
        tensors: The tensors that an offload moves.
        containers: Its modules, dicts, lists and other objects with attributes or items that can be reassigned.
        entries: By the id of each container, its attributes and items.
        rewritten: The containers that mention the device, each with entries that mention the CPU instead.
        device: The policy's device, or `None` if it is on the CPU already.
    """

    def __init__(self, policy: Any) -> None:
        self._policy = policy
        self.visits = list(walk(policy))
        objects = [visit.value for visit in self.visits if type(visit.value) not in contents.ATOMS]
        self.ids = {id(value) for value in objects}
        self.all_tensors = [value for value in objects if isinstance(value, Tensor)]
        self.tensors = [tensor for tensor in self.all_tensors if is_on_device(tensor) and is_dense(tensor.data)]
        self.device = self.tensors[0].device if self.tensors else None
        self._is_compiled = any(is_compiled_for_the_device(value) for value in objects)

        self.entries = {id(value): contents.entries(value) for value in objects if contents.is_container(value)}
        self.containers = [value for value in objects if id(value) in self.entries]
        self.rewritten: list[tuple[Any, dict[Any, Any]]] = []
        for container in self.containers:
            entries = self.entries[id(container)]
            names = [name for name, value in entries.items() if _names_an_accelerator(value, name)]
            if names:
                self.device = self.device or torch.device(entries[names[0]])
            if names or isinstance(container, TensorDictBase):  # Rewriting a tensordict's entries clears its cache.
                self.rewritten.append((container, entries | {name: _same_kind(CPU, entries[name]) for name in names}))

        self._watch = Watch()  # Notices a reassigned attribute or item, and a tensor that has changed its device.
        self._watch.add_objects(self.containers)
        all_tensors = self.all_tensors
        self._watch.add_reading(lambda: [tensor.device for tensor in all_tensors])

    def is_current(self, policy: Any) -> bool:
        return policy is self._policy and self._watch.is_unchanged()

    def reason_to_refuse(self) -> str | None:
        """Say why an offload would break the policy, perhaps with no error. Return `None` if it wouldn't."""
        if self._is_compiled:
            return "it has a module that is compiled or scripted for the device"
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if is_distributed and any(tensor.requires_grad for tensor in self.tensors):
            return "torch.distributed is running, and moving a parameter drops the hooks that reduce its gradient"
        return None


@dataclass
class _Restoration:
    """The assignments that put a policy back on its device."""

    tensor_data: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    container_entries: list[tuple[Any, dict[Any, Any]]] = field(default_factory=list)

    def apply(self) -> None:
        for tensor, data in self.tensor_data:
            tensor.data = data
        for container, entries in self.container_entries:
            contents.set_entries(container, entries)


class _Offloaded:
    """The state of one offload. The constructor downloads the policy's tensors, but leaves the policy unchanged."""

    def __init__(self, inventory: _Inventory) -> None:
        self._inventory = inventory
        self._device_data = [tensor.data for tensor in inventory.tensors]
        device_storages = list({data.untyped_storage(): None for data in self._device_data})
        downloads = download_bytes(device_storages)
        self._cpu_storage_of = {
            storage: values.clone().untyped_storage()
            for storage, values in zip(device_storages, downloads, strict=True)
        }
        self._device_storage_of = {on_cpu: storage for storage, on_cpu in self._cpu_storage_of.items()}
        self._downloaded = dict(zip(device_storages, downloads, strict=True))  # To detect writes on the CPU.
        self._watch: Watch | None = None

    def point_at_the_cpu(self) -> None:
        for tensor, data in zip(self._inventory.tensors, self._device_data, strict=True):
            tensor.data = _view_like(data, self._cpu_storage_of[data.untyped_storage()])
        for container, entries in self._inventory.rewritten:
            contents.set_entries(container, entries)
        watch = Watch()
        watch.add_objects(self._inventory.containers)
        self._watch = watch

    @torch.inference_mode(False)  # A tensor that is made in inference mode can't be updated outside it.
    def plan_restoration(self) -> _Restoration:
        """Upload what has changed on the CPU, and list the assignments that remain to be made."""
        for storage, cpu_storage in self._cpu_storage_of.items():
            values = bytes_of(cpu_storage)
            if not torch.equal(values, self._downloaded[storage]):
                (uploaded,) = move([values], storage.device)
                bytes_of(storage).resize_(len(values)).copy_(uploaded)  # Acting may have called `resize_`.

        restoration = _Restoration()
        for tensor, data in zip(self._inventory.tensors, self._device_data, strict=True):
            restoration.tensor_data.append((tensor, self._data_on_the_device(tensor.data, data)))
        if self._watch is not None and self._watch.is_unchanged():
            self._plan_containers([container for container, _ in self._inventory.rewritten], restoration)
        else:
            self._plan_containers(self._inventory.containers, restoration)
        return restoration

    def _data_on_the_device(self, data: Tensor, original: Tensor | None = None) -> Tensor:
        """Return the device's version of `data`. That is `original` itself if the tensor's memory and layout stayed."""
        if not data.is_cpu:
            return data
        device: Any = self._inventory.device if original is None else original.device
        cpu_storage = data.untyped_storage()
        if cpu_storage not in self._device_storage_of:  # Acting has made this memory.
            if data.dtype in (torch.float64, torch.complex128):  # MPS lacks these, so `move` converts them.
                return move([data], device)[0]
            self._device_storage_of[cpu_storage] = move([bytes_of(cpu_storage)], device)[0].untyped_storage()
        storage = self._device_storage_of[cpu_storage]
        if original is not None and storage is original.untyped_storage() and layout_of(data) == layout_of(original):
            return original
        return _view_like(data, storage)

    def _plan_containers(self, containers: list[Any], restoration: _Restoration) -> None:
        """Add `containers` to `restoration`, with the attributes and items that acting has assigned.

        A new tensor goes to the device, where stock TorchRL would have made it. It stays on the CPU if it replaces a
        CPU tensor, or if it is put in a container with nothing of the device in it, such as a list that logs values.
        """
        cpu_entries = {id(container): entries for container, entries in self._inventory.rewritten}
        to_upload = []  # Each item is a dict of entries, and the name of the entry to upload.
        staying = []  # The newly assigned values that stay on the CPU.
        for container in containers:
            original = self._inventory.entries[id(container)]
            offloaded = cpu_entries.get(id(container), original)
            now = contents.entries(container)
            changed = contents.changed_names(now, offloaded)
            for name in changed:
                if self._goes_to_the_device(container, name, now[name]):
                    to_upload.append((now, name))
                else:
                    staying.append(now[name])
            for name in now.keys() - set(changed):
                now[name] = original[name]  # An attribute such as `self.device` gets its old value back.
            if changed or id(container) in cpu_entries:
                restoration.container_entries.append((container, now))

        if not to_upload:
            return
        values = tuple(entries[name] for entries, name in to_upload)
        copies = self._copy_to_the_device(values, staying, restoration)
        for (entries, name), copy in zip(to_upload, copies, strict=True):
            entries[name] = self._named_for_the_device(copy, name)

    def _goes_to_the_device(self, container: Any, name: Any, value: Any) -> bool:
        """Tell whether `value`, which acting has made the entry `name` of `container`, belongs on the device."""
        if not (_names_the_cpu(value, name) or contents.leads_to(value, _is_tensor_or_device)):
            return False
        original = self._inventory.entries[id(container)]
        replaced = original.get(name)
        had_a_device = _names_the_cpu(replaced, name) or contents.leads_to(replaced, torch.is_tensor)
        if had_a_device and not self._has_device_parts(replaced):  # The user keeps this entry on the CPU.
            return False
        return self._is_module_or_its_table(container) or self._has_device_parts(original)

    def _has_device_parts(self, value: Any) -> bool:
        """Tell whether `value` leads to an offloaded tensor, to a module, or to the name of the device."""
        offloaded = {id(tensor) for tensor in self._inventory.tensors}
        for visit in walk(value):
            if id(visit.value) in offloaded or contents.is_network(visit.value):
                return True
            if _names_an_accelerator(visit.value, visit.name):
                return True
        return False

    def _is_module_or_its_table(self, container: Any) -> bool:
        """Tell whether `container` is a module, or a module's `_parameters`, `_buffers` or `_modules`."""
        modules = [value for value in self._inventory.containers if isinstance(value, nn.Module)]
        tables = [vars(module).get(name) for module in modules for name in contents.MODULE_TABLES]
        return any(container is each for each in (*modules, *tables))

    def _copy_to_the_device(self, values: tuple[Any, ...], staying: list[Any], restoration: _Restoration) -> Any:
        """Return copies of `values`, and have `restoration` move the copies to the device.

        The originals must stay on the CPU, because the collector may still use them, as it does the last observation.
        Whatever the policy had before, and whatever the list `staying` leads to, is neither copied nor moved.
        """
        kept = self._inventory.ids | {id(visit.value) for visit in walk(staying)}
        kept_storages = {tensor.untyped_storage() for tensor in self._inventory.all_tensors if is_dense(tensor)}

        def is_shared(value: Any) -> bool:
            if id(value) in kept:
                return True
            if is_dense(value):  # A view of the policy's memory must go on sharing that memory.
                return not value.is_cpu or value.untyped_storage() in kept_storages
            return not contents.leads_to(value, _is_tensor_or_device)

        copies = Copy().update(Source(is_shared).snapshot(values))
        for visit in walk(copies, skip=lambda value: id(value) in kept):
            value = visit.value
            if is_dense(value):
                storage = value.untyped_storage()
                was_on_the_cpu_before_the_offload = storage in kept_storages and storage not in self._device_storage_of
                if not was_on_the_cpu_before_the_offload:
                    restoration.tensor_data.append((value, self._data_on_the_device(value.data)))
            elif contents.is_container(value):
                entries = {
                    name: self._named_for_the_device(each, name) for name, each in contents.entries(value).items()
                }
                restoration.container_entries.append((value, entries))
        return copies

    def _named_for_the_device(self, value: Any, name: Any) -> Any:
        """Return the device's name if `value`, the entry `name`, names the CPU. Return any other `value` as it is."""
        return _same_kind(self._inventory.device, value) if _names_the_cpu(value, name) else value


def _is_tensor_or_device(value: Any) -> bool:
    return isinstance(value, Tensor | torch.device)


def _names_an_accelerator(value: Any, name: Any) -> bool:
    return type(value) in (str, torch.device) and names_the_device(value, name)


def _names_the_cpu(value: Any, name: Any) -> bool:
    if type(value) is str:
        return value == "cpu" and "device" in str(name)
    return type(value) is torch.device and value == CPU


def _same_kind(device: Any, example: str | torch.device) -> str | torch.device:
    """Return `device` as a string if `example` is a string, and otherwise as it is."""
    return str(device) if isinstance(example, str) else device


def _view_like(tensor: Tensor, storage: UntypedStorage) -> Tensor:
    """Make a view of `storage` that can replace the data of `tensor`."""
    with torch.inference_mode(tensor.is_inference()):
        return view_of(storage, layout_of(tensor))
