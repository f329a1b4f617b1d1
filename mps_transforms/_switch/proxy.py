"""The proxy that a program holds when it asks for an env on `mps`, and the simulator has to stay on the CPU.

`install()` patches TorchRL so that such an env becomes three objects; the hooks in `envs.py` make them.

- The *CPU env* is the env exactly as a program on the CPU would have built it.
- The *proxy* is what the program holds. It shares the CPU env's `__dict__`, but its data and specs are on the device.
- The *bridge* is a hidden wrapper around the CPU env. It moves each step's data, and makes the specs on the device.

The class of a proxy is made at run time from the CPU env's class, with this method resolution order:

    Proxy               sends `_step` and `_reset` through the bridge to the CPU env
    the user's class    if there is one; its other methods run on the proxy, and so see data on the device
    a forwarding class  takes specs from the bridge, and runs most of TorchRL's public methods on the CPU env
    _ProxyBase          has the methods that need more than forwarding, such as `to` and `rollout`
    TorchRL's class     runs `step` and `reset` unchanged
"""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor
from torchrl.data import Composite, TensorSpec
from torchrl.envs import EnvBase, TransformedEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from .. import _upstream
from .._diagnosis.reasons import Reason
from .._envs.pipeline import Pipeline
from .._envs.ready_env import ReadyEnv
from .._objects.contents import MODULE_TABLES
from .._transfer.action_specs import synced_specs_of
from .._transfer.devices import CPU, is_mps, resolve_device
from .._transfer.layers import EnvProxy, cpu_env_of, layers, overridden_step_methods
from .._transfer.narrowing import narrowing
from .._transfer.trees import accelerator_of, downloaded, uploaded
from .._transfer.users_code import is_users, subclass_with
from .._transforms.casts import SafeDeviceCast
from .log import log


@dataclass
class _ProxyState:
    """What belongs to the proxy alone, and so can't go in the `__dict__` that it shares with the CPU env."""

    cpu_env: EnvBase
    device: torch.device
    reason: Reason  # Why the env was given a proxy, for the log and for `diagnose`.
    base_proxy: EnvBase | None  # For a `TransformedEnv` around another proxy, that inner proxy.
    bridge: Bridge | None = None  # Made on first use.


_states: weakref.WeakKeyDictionary[Any, _ProxyState] = weakref.WeakKeyDictionary()


def make_proxy(
    cpu_env: EnvBase, device: torch.device, base_proxy: EnvBase | None = None, reason: Reason = Reason.MOVED
) -> Any:
    """Return a new proxy for `cpu_env` on `device`, or `cpu_env` itself if `device` is the CPU.

    `base_proxy` is what the new proxy gives as its `base_env`. Pickles call this function with these arguments.
    """
    if device == CPU:
        return cpu_env
    proxy = object.__new__(_proxy_class(cpu_env.__class__))
    object.__setattr__(proxy, "__dict__", vars(cpu_env))
    _states[proxy] = _ProxyState(cpu_env, device, reason, base_proxy)
    log.report_takeover("env", cpu_env, reason)
    return proxy


def turn_into_proxy(env: Any, device: torch.device, reason: Reason) -> None:
    """Change `env`, and each env that it wraps, into a proxy in place, as `env.to(device)` must."""
    if isinstance(env, Proxy):
        return
    was_a_proxy = env in _states
    cpu_env = _states[env].cpu_env if was_a_proxy else object.__new__(type(env))
    object.__setattr__(cpu_env, "__dict__", vars(env))
    # Bind the methods that TorchRL stores as attributes to the CPU env. Bound to the proxy, they would be a strong
    # reference from a value of `_states` to its weak key, and neither env would ever be freed.
    for name, value in vars(env).items():
        if isinstance(value, MethodType) and value.__self__ is env and not is_users(value):
            vars(env)[name] = MethodType(value.__func__, cpu_env)
    base_env = env.base_env if isinstance(env, TransformedEnv) else None
    if base_env is not None:
        turn_into_proxy(base_env, device, reason)
        _set_base_env(cpu_env, base_env.cpu_env)
    _states[env] = _ProxyState(cpu_env, device, reason, base_proxy=base_env)
    object.__setattr__(env, "__class__", _proxy_class(env.__class__))
    log.report_takeover("env", cpu_env, reason)


def turn_into_plain_env(proxy: Any) -> None:
    """Change `proxy` in place into an ordinary env on the CPU. A proxy that it wraps stays a proxy."""
    _sync_spec_edits(proxy)
    # The entry stays in `_states` to keep the CPU env alive: collecting it would close the shared simulator.
    state = _states[proxy]
    object.__setattr__(proxy, "__class__", proxy.stock_class)
    if isinstance(proxy, TransformedEnv):
        _set_base_env(proxy, proxy.base_env if state.base_proxy is None else state.base_proxy)
    state.bridge = None


def _set_base_env(env: Any, base_env: EnvBase) -> None:
    """Make the `TransformedEnv` `env` wrap `base_env`, and make `env` the container of its transform."""
    env.base_env = base_env
    _upstream.set_direct_container(env.transform, env)
    env.empty_cache()


def _sync_spec_edits(proxy: Any) -> None:
    """Exchange edits between the specs of `proxy` and those of its CPU env. With no bridge, there are none yet."""
    bridge = _states[proxy].bridge
    if bridge is not None:
        bridge.sync_specs(compare_leaves=True)


class Proxy(EnvProxy):
    """The first base of every proxy. It comes before the user's class, whose `_step` and `_reset` need CPU data."""

    stock_class: type  # The class of the CPU env.
    device: torch.device
    to: Any

    @property
    def cpu_env(self) -> EnvBase:
        """The CPU env, after it has received any edits that the program has made to the proxy's specs."""
        _sync_spec_edits(self)
        return _states[self].cpu_env

    @property
    def bridge(self) -> Bridge:
        """The bridge, with specs that are made from the CPU env's current specs."""
        state = _states[self]
        if state.bridge is None:
            state.bridge = Bridge(state.cpu_env, state.device)
        state.bridge.sync_specs()
        return state.bridge

    @property
    def reason(self) -> Reason:
        return _states[self].reason

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self.bridge.step_on_cpu(tensordict)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        return self.bridge.reset_on_cpu(tensordict, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        """Set the attribute through the CPU env, which gets the CPU version of a spec or of an env."""
        is_users_simulator = is_users(self.stock_class) and not _upstream.wraps_a_library(self.stock_class)
        if is_users_simulator and _has_tensors_on_mps(value):
            # The user's `_step` will compute with `value`, so the whole env moves to the device, with no proxy.
            turn_into_plain_env(self)
            setattr(self, name, value)
            self.to("mps")
        else:
            setattr(self.cpu_env, name, _cpu_version(value) if isinstance(value, TensorSpec | EnvBase) else value)
            _sync_spec_edits(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = _states[self]
        return make_proxy, (self.cpu_env, state.device, state.base_proxy, state.reason)

    def __del__(self) -> None:
        """Don't close the simulator: the CPU env may still be in use, and closes it when it is itself collected."""


class _ProxyBase:
    """Replaces some of TorchRL's methods. It comes after the user's class, so that calls to `super()` arrive here."""

    bridge: Bridge
    torchrl_class: Any  # The TorchRL class that comes next in the method resolution order.

    @property
    def device(self) -> torch.device:
        return _states[self].device

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        return self.bridge.rand_action_on_cpu(self.torchrl_class.rand_action, tensordict)

    def rollout(self: Any, *args: Any, **kwargs: Any) -> TensorDictBase:
        policy = args[1] if len(args) > 1 else kwargs.get("policy")  # TorchRL's order is `max_steps, policy`.
        # A `RandomPolicy` has its own copy of the action spec. Give every copy the latest mask and bounds.
        synced_specs_of(self.bridge).add_random_policy(policy, self.bridge)
        self.bridge.sync_action_spec()
        return self.torchrl_class.rollout(self, *args, **kwargs)

    def step_and_maybe_reset(self: Any, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        # `untouched` promises that nobody edits the step's output before the reset, so the bridge needn't download
        # it again. The private method is the plain implementation, which a subclass or `compile` doesn't replace.
        with self.bridge.untouched(tensordict) as step_input:
            return EnvBase._step_and_maybe_reset(self, step_input)

    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Pass a change of dtype to the CPU env. For a move to another device, stop being a proxy first."""
        torchrl_to = self.torchrl_class.to
        devices = [value for value in (*args, *kwargs.values()) if isinstance(value, str | torch.device)]
        if not devices:
            torchrl_to(self.cpu_env, *args, **kwargs)
        elif resolve_device(devices[0]) != self.device:
            turn_into_plain_env(self)
            torchrl_to(self, *args, **kwargs)
        return self

    def _apply(self: Any, fn: Any, recurse: bool = True) -> Any:
        """Ignore a move to `mps` by a module that holds this env, since the shared tensors must stay on the CPU."""
        moves_to_mps = fn(torch.empty(0)).is_mps
        return self if moves_to_mps else self.torchrl_class._apply(self, fn, recurse)

    def __getattr__(self, name: str) -> Any:
        """Look in the CPU env. Where a `TransformedEnv` would fall back to its base env, use that env's proxy."""
        state = _states[self]
        if state.base_proxy is None:
            return getattr(state.cpu_env, name)
        if name == "base_env":
            return state.base_proxy
        is_parameter_buffer_or_module = any(name in vars(self)[table] for table in MODULE_TABLES)
        if is_parameter_buffer_or_module or name.startswith("__"):
            return getattr(state.cpu_env, name)
        return getattr(state.base_proxy, name)


def _has_tensors_on_mps(value: Any) -> bool:
    """Whether `value` is a tensor on `mps`, or a module with parameters there."""
    if isinstance(value, torch.nn.Module):
        return is_mps(accelerator_of(list(value.parameters())))
    return isinstance(value, Tensor) and is_mps(accelerator_of(value))


def _cpu_version(value: Any) -> Any:
    """Return a spec or data moved to the CPU, or the CPU env of a proxy. Any other value is returned unchanged."""
    return value.to(CPU) if isinstance(value, TensorSpec) else downloaded(cpu_env_of(value))


# Making the class of a proxy.

# These methods of TorchRL only call other methods. On the proxy, they reach the user's overrides with device data.
_RUN_ON_THE_PROXY = frozenset(
    {"step", "reset", "rand_step", "maybe_reset", "step_mdp", "all_actions", "check_env_specs", "auto_specs_"}
    | {"append_transform", "insert_transform", "forward", "to", "cardinality"}
)
# These take or make data on the device, which the bridge's versions handle with the fewest downloads.
_RUN_ON_THE_BRIDGE = (
    "any_done",
    "fake_tensordict",
    "_reset_proc_data",
    "_post_step_mdp_hooks",
    "_reset_on_native_autoreset",
)


@functools.cache
def _proxy_class(env_class: type) -> Any:
    """Make the class for the proxies of `env_class`, with the bases that the module docstring lists."""
    torchrl_class = next(base for base in env_class.__mro__ if _is_torchrl_env_class(base))
    proxy_class = subclass_with(env_class, Proxy, _forwarding_class(torchrl_class))
    for name in overridden_step_methods(env_class):
        setattr(proxy_class, name, functools.partialmethod(_call_users_override, name))
    return proxy_class


def _call_users_override(proxy: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call the user's own `step`, `reset` or the like, which was written for the CPU and may use float64.

    `narrowing` retries in float32 each operation that `mps` refuses for its float64.
    """
    override = getattr(super(Proxy, proxy), name)
    return narrowing(override, *args, **kwargs)


@functools.cache
def _forwarding_class(torchrl_class: type) -> type:
    """Make a subclass of `torchrl_class` that forwards its public members to the bridge or to the CPU env."""
    torchrl_members: dict[str, Any] = {}
    for base in reversed(torchrl_class.__mro__):
        if _is_torchrl_env_class(base):
            torchrl_members.update(vars(base))

    namespace: dict[str, Any] = {name: _bridge_method(name) for name in _RUN_ON_THE_BRIDGE}
    for name, member in torchrl_members.items():
        is_public = not name.startswith("_") or name in ("__getitem__", "__setitem__")
        is_handled = name in _RUN_ON_THE_BRIDGE or name in _RUN_ON_THE_PROXY or name in vars(_ProxyBase)
        # `EnvBase.set_seed` stays on the proxy too: it calls `_set_seed`, which may be the user's or may call `reset`.
        if not is_public or is_handled or member is vars(EnvBase)["set_seed"]:
            continue
        if isinstance(member, property):
            namespace[name] = _forwarding_property(torchrl_class, name)
        elif isinstance(member, FunctionType):
            namespace[name] = _cpu_env_method(torchrl_class, name)
    namespace.update(torchrl_class=torchrl_class, __module__=__name__)
    return type(torchrl_class.__name__, (_ProxyBase, torchrl_class), namespace)


def _is_torchrl_env_class(cls: type) -> bool:
    return issubclass(cls, EnvBase) and cls.__module__.startswith("torchrl.") and not is_users(cls)


def _bridge_method(name: str) -> Any:
    """Make a method that calls the bridge's method `name`."""
    return lambda proxy, *args, **kwargs: getattr(proxy.bridge, name)(*args, **kwargs)


def _forwarding_property(torchrl_class: type, name: str) -> property:
    """Make a property that reads one of `EnvBase`'s specs from the bridge, and anything else from the CPU env."""
    is_spec = name == "specs" or name.removesuffix("_unbatched").endswith("_spec")
    if is_spec and hasattr(EnvBase, name):
        return property(lambda proxy: getattr(proxy.bridge, name))
    return property(lambda proxy: getattr(torchrl_class, name).__get__(_states[proxy].cpu_env))


def _cpu_env_method(torchrl_class: type, name: str) -> Any:
    """Make a method that runs TorchRL's method `name` on the CPU env, and converts its arguments and its result."""

    @functools.wraps(getattr(torchrl_class, name))
    def method(proxy: Any, *args: Any, **kwargs: Any) -> Any:
        cpu_kwargs = {key: _cpu_version(value) for key, value in kwargs.items()}
        result = getattr(torchrl_class, name)(proxy.cpu_env, *map(_cpu_version, args), **cpu_kwargs)
        if result is proxy.cpu_env:
            return proxy
        if isinstance(result, EnvBase) and not isinstance(result, Proxy):
            wraps_this_env = isinstance(result, TransformedEnv) and result.base_env is proxy.cpu_env
            return make_proxy(result, proxy.device, proxy if wraps_this_env else None, proxy.reason)
        if isinstance(result, Tensor) or is_tensor_collection(result):
            return uploaded(result, proxy.device)
        return result

    return method


# The bridge.

_SpecPath = tuple[str, ...]  # Such as ("input_spec", "full_action_spec", "action").
_LeafSpecs = dict[_SpecPath, TensorSpec]


class Bridge(ReadyEnv):
    """A `TransformedEnv` around the CPU env, whose only transform is a cast to float32 on `device`.

    Attributes:
        source_specs: The CPU env's input and output specs from which the bridge's own specs were last made.
        cpu_leaves: The CPU env's leaf specs at that moment, by which later edits are noticed.
        device_leaves: The bridge's own leaf specs at that moment, for the same purpose.
    """

    def __init__(self, cpu_env: EnvBase, device: torch.device) -> None:
        super().__init__(cpu_env, Pipeline())
        cast = SafeDeviceCast(device)
        self.transform.set_transforms([cast], [cast])  # Run the cast, and also become its container.
        self.__dict__.update(source_specs=(None, None), cpu_leaves={}, device_leaves={})

    @torch.compiler.disable
    def step_on_cpu(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Download the input, run the CPU env's `_step`, and upload the output."""
        cpu_env = self.base_env
        cpu_input = self.transform.inv(tensordict)
        # Call the class's method. A `_step` that the program has set on the instance has already run, on the proxy.
        output = type(cpu_env)._step(cpu_env, cpu_input)
        output = cpu_env._complete_done(cpu_env.full_done_spec, output)
        return self.transform._step(cpu_input, output)

    @torch.compiler.disable
    def reset_on_cpu(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        """Download the whole input, even keys that have no spec, run the CPU env's `_reset`, and upload the output."""
        cpu_env = self.base_env
        cpu_input = None if tensordict is None else self.transform._reset_env_preprocess(tensordict.copy())
        done_spec = cpu_env.full_done_spec
        output = type(cpu_env)._reset(cpu_env, cpu_input, **kwargs)
        output = cpu_env._complete_done(done_spec, output)
        return self.transform._reset(output.empty() if cpu_input is None else cpu_input, output)

    def rand_action_on_cpu(self, rand_action: Any, tensordict: TensorDictBase | None) -> TensorDictBase:
        """Call the unbound method `rand_action` on the CPU env, so that a seed gives the same actions as on the CPU."""
        synced_specs_of(self).sync(on_device=False)  # Give the CPU's action spec the latest mask and bounds.
        cpu_env = self.base_env
        cpu_input = None if tensordict is None else self.transform.inv(tensordict.exclude("next"))
        cpu_actions = rand_action(cpu_env, cpu_input).select(*cpu_env.action_keys)
        actions = self.transform.cast.crossing.to_device(cpu_actions)
        return actions if tensordict is None else tensordict.update(actions)

    def sync_specs(self, compare_leaves: bool = False) -> None:
        """Make the bridge's specs again if the CPU env has replaced its own.

        `compare_leaves` also finds leaves that were added, replaced or deleted, on either side, and passes those
        edits to the other side. That is too slow for every step.
        """
        cpu_env = self.base_env
        if compare_leaves and isinstance(cpu_env, TransformedEnv) and vars(cpu_env)["_output_spec"] is None:
            return  # The CPU env has dropped its specs, and making them fails while a normaliser has no statistics.
        simulator = layers(cpu_env)[-1]
        if not _upstream.has_input_spec(simulator):
            _unlock_metadata_specs(simulator)
        input_spec = cpu_env.input_spec
        output_spec = cpu_env.output_spec
        source_input_spec, source_output_spec = self.source_specs
        is_stale = input_spec is not source_input_spec or output_spec is not source_output_spec
        if compare_leaves and not is_stale:
            self._copy_edits_to_cpu_env()
            cpu_edits = _edited_paths(_leaf_specs(cpu_env), self.cpu_leaves)
            is_stale = bool(cpu_edits) or self.is_spec_locked != cpu_env.is_spec_locked
        if is_stale:
            self.empty_cache()
            self.set_spec_lock_(cpu_env.is_spec_locked)
            self.__dict__.update(
                source_specs=(input_spec, output_spec), cpu_leaves=_leaf_specs(cpu_env), device_leaves=_leaf_specs(self)
            )

    def _copy_edits_to_cpu_env(self) -> None:
        """Repeat on the CPU env's specs each edit that the program has made to the specs on the device."""
        cpu_env = self.base_env
        leaves = _leaf_specs(self)
        edited_paths = _edited_paths(leaves, self.device_leaves)
        if not edited_paths:
            return
        was_locked = cpu_env.is_spec_locked
        cpu_env.set_spec_lock_(False)
        for path in edited_paths:
            spec_name, *key = path
            cpu_spec = getattr(cpu_env, spec_name)
            if path in leaves:
                cpu_spec[tuple(key)] = leaves[path].to(CPU)
            else:
                del cpu_spec[tuple(key)]
        cpu_env.set_spec_lock_(was_locked)


def _unlock_metadata_specs(simulator: Any) -> None:
    """Let a `SerialEnv` or a `ParallelEnv` make its specs again, which it drops when it closes.

    It builds them from `meta_data.specs`. On the CPU the first build locks those, so a second needs an unlocked clone.
    """
    if isinstance(simulator, BatchedEnvBase) and not isinstance(simulator.meta_data, list):
        simulator.meta_data.specs = simulator.meta_data.specs.clone()


def _leaf_specs(env: EnvBase) -> _LeafSpecs:
    """Return the leaves of the input and output specs of `env`, by path."""
    return _leaves_under(env.input_spec, ("input_spec",)) | _leaves_under(env.output_spec, ("output_spec",))


def _leaves_under(spec: Any, path: _SpecPath) -> _LeafSpecs:
    leaves: _LeafSpecs = {}
    if type(spec) is Composite:
        for name, child in spec.items():
            leaves.update(_leaves_under(child, (*path, name)))
    elif spec is not None and not isinstance(spec, Composite):
        # A lazy stack, which subclasses `Composite`, is left out: its leaves are new at each read, and so look edited.
        leaves[path] = spec
    return leaves


def _edited_paths(current: _LeafSpecs, earlier: _LeafSpecs) -> list[_SpecPath]:
    """Return the paths of the leaves that have been added, replaced or deleted."""
    return [path for path in current | earlier if current.get(path) is not earlier.get(path)]
