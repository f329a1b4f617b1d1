"""A CPU copy of a policy that follows it completely, and gives back what acting changes."""

from __future__ import annotations

from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from .. import _upstream
from .._transfer import object_graph as graph
from .._transfer.devices import CPU
from .._transfer.tensors import move


class Mirror:
    """Keeps `actor` equal to `policy`, on the CPU.

    Whatever holds nothing of the device is shared, and so can't go stale; a policy that is all on the CPU is its own
    actor. The rest is copied once and then updated in place, so a compiled actor isn't compiled again.
    """

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self._twins: dict[int, tuple[Any, Any]] = {}  # By the original's id: the original, and its copy.
        self._given: dict[int, Any] = {}  # By the original's id: the values or the entries that its copy was given.
        self.actor = self._follow()

    @property
    def is_copy(self) -> bool:
        """Whether following the policy uses the device."""
        return self.actor is not self.policy

    def pull(self) -> None:
        """Bring the actor up to date, with one wait."""
        if self.is_copy:
            self._follow()

    def push(self) -> None:
        """Write to the policy what has changed in the actor since `pull`."""
        originals = {id(twin): original for original, twin in self._twins.values()}
        changed = [
            (original, twin.detach())
            for key, (original, twin) in self._twins.items()
            if isinstance(twin, Tensor) and not twin.equal(self._given[key])  # BatchNorm bumps no version counter.
        ]
        for device in {original.device for original, _ in changed}:
            here = [pair for pair in changed if pair[0].device == device]
            for (original, _), value in zip(here, move([twin for _, twin in here], device), strict=True):
                original.data.copy_(value)
        for key, (original, twin) in self._twins.items():
            if not isinstance(twin, Tensor) and not graph.is_frozen(twin):
                self._push_entries(original, graph.entries(twin), self._given[key], originals)

    def _push_entries(self, original: Any, now: dict, given: dict, originals: dict[int, Any]) -> None:
        if _same(now, given):
            return
        before, after = graph.entries(original), {}
        for name, value in now.items():
            if name in given and name in before and value is given[name]:
                after[name] = before[name]
            elif isinstance(before.get(name), Tensor) and before[name].is_cpu:
                after[name] = value
            else:
                after[name] = self._for_policy(value, originals)
        graph.fill(original, after)

    def _for_policy(self, value: Any, originals: dict[int, Any]) -> Any:
        if id(value) in originals:
            return originals[id(value)]
        if isinstance(value, Tensor):
            return move([value], self._device)[0]
        if not isinstance(value, tuple | list | dict | deque) and not graph.is_frozen(value):
            return value
        new = {name: self._for_policy(entry, originals) for name, entry in graph.entries(value).items()}
        if _same(new, graph.entries(value)):
            return value
        if graph.is_frozen(value):
            return graph.rebuilt(value, new)
        graph.fill(value := graph.blank(value), new)
        return value

    def _follow(self) -> Any:
        bound = graph.device_bound(self.policy)
        bound = bound or ({id(self.policy): self.policy} if self._twins else {})  # It was moved to the CPU.
        if any(map(_upstream.is_compiled, bound.values())):
            raise ValueError(
                "A compiled or scripted module on the device can't be copied to the CPU. Pass the plain module "
                "with compile_policy=True, or pass act_on='device'."
            )
        earlier, self._twins, self._given = self._twins, {}, {}
        tensors = [node for node in bound.values() if isinstance(node, Tensor)]
        self._device = tensors[0].device if tensors else CPU
        for tensor, value in zip(tensors, move([tensor.detach() for tensor in tensors], CPU), strict=True):
            twin = earlier.get(id(tensor), (None, None))[1]
            if twin is not None and twin.shape == value.shape and twin.dtype == value.dtype:
                twin.data.copy_(value)
            elif isinstance(tensor, nn.Parameter):
                twin = nn.Parameter(value.clone(), tensor.requires_grad)
            else:
                twin = value.clone()
            self._twins[id(tensor)], self._given[id(tensor)] = (tensor, twin), value
        return self._twin(self.policy, bound, earlier)

    def _twin(self, node: Any, bound: dict[int, Any], earlier: dict[int, tuple[Any, Any]]) -> Any:
        key = id(node)
        if key not in bound:
            return node
        if key in self._twins:
            return self._twins[key][1]
        twin = earlier[key][1] if key in earlier else None
        if not graph.is_frozen(node):
            twin = graph.blank(node) if twin is None else twin
            self._twins[key] = (node, twin)  # Before its entries, which may lead back to it.
        new = {
            name: _host_name(value) if graph.names_a_device(name, value) else self._twin(value, bound, earlier)
            for name, value in graph.entries(node).items()
        }
        if twin is None or not _same(new, graph.entries(twin)):
            if graph.is_frozen(node):
                twin = graph.rebuilt(node, new)
            else:
                graph.fill(twin, new)
        self._twins[key], self._given[key] = (node, twin), new
        return twin


def refuse_background(uses_device: bool) -> None:
    """`start()` collects on a second thread, which must not use the device."""
    if uses_device:
        raise RuntimeError(
            "collector.start() would read the policy on the device from a second thread, and MPS supports one. "
            "Iterate over the collector instead, or pass num_collectors=1 to collect in a worker process."
        )


def _same(first: dict, second: dict) -> bool:
    return len(first) == len(second) and all(name in second and second[name] is first[name] for name in first)


def _host_name(device: str | torch.device) -> str | torch.device:
    return "cpu" if isinstance(device, str) else CPU
