"""The private names of TorchRL, tensordict, PyTorch and Ray that the library reads or writes, each with its reason.

What our subclasses inherit or override is not here, nor what `watch_transfers` patches, which is in
`_diagnosis/observer.py`. `tests/test_upstream.py` pins these and the inherited ones, and fails on any other.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import re
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from types import FrameType
from typing import Any
from unittest import mock

import torch
import torch._dynamo
from tensordict import NestedKey, TensorDict, TensorDictBase, is_tensor_collection
from tensordict.nn.utils import _set_dispatch_td_nn_modules
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode
from torch.utils._pytree import tree_flatten as tree_flatten  # Walks any state dict, and has no public home.
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_unflatten as tree_unflatten
from torchrl import envs
from torchrl.data import ReplayBuffer
from torchrl.data.tensor_specs import ContinuousBox
from torchrl.envs import EnvBase, ParallelEnv, TrajCounter, Transform, TransformedEnv, VecNormV2
from torchrl.envs.batched_envs import BatchedEnvBase
from torchrl.envs.common import _EnvWrapper
from torchrl.envs.utils import _aggregate_end_of_traj, _make_compatible_policy
from torchrl.modules.utils.utils import _compute_missing_env_transforms

from ._hook import Hook

MODULE_TABLES = ("_parameters", "_buffers", "_modules")
"""The dicts in a module's `__dict__` whose entries users write as attributes."""

TENSORDICT_CACHES = ("_cache", "_last_op", "__lock_parents_weakrefs")
"""What a tensordict leaves out of a pickle. The first holds answers that go stale when its entries change."""


def unchecked_tensordict(like: TensorDictBase, entries: dict[str, Any], device: torch.device | None) -> TensorDict:
    """A tensordict shaped as `like`. The public constructor checks, moves and waits for every leaf."""
    return TensorDict._new_unsafe(entries, like.batch_size, device, like._maybe_names(), nested=False)


def plain_tensordict(entries: dict[Any, Any], shape: torch.Size, device: torch.device | None = None) -> TensorDict:
    """A tensordict of `entries`, which are known to fit it."""
    return TensorDict._new_unsafe(entries, shape, device, nested=False)


@functools.cache
def mend_downloads() -> None:
    """Have `to("cpu")` gather a tensordict's slices on `mps` first. It copies without blocking, which spoils them.

    For a source with gaps, `Copy.mm` downloads into a temporary and reads that before it has arrived. `_to` is where
    every tensordict's move has its arguments parsed.
    """

    def to(stock: Any, data: Any, device: Any, dtype: Any, non_blocking: bool | None, *rest: Any) -> Any:
        may_spoil = device is not None and device.type == "cpu" and non_blocking is not False
        if may_spoil and any(map(_has_gaps_on_mps, data._values_list(True, True))):
            if rest[4]:  # In place, so there is no copy to gather into.
                non_blocking = False
            else:
                data = data.apply(lambda x: x.contiguous() if _has_gaps_on_mps(x) else x, propagate_lock=True)
        return stock(data, device, dtype, non_blocking, *rest)

    Hook(TensorDictBase, "_to", to).apply()


def _has_gaps_on_mps(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_mps and not leaf.is_contiguous()


def overwrite(data: TensorDictBase, source: TensorDictBase) -> None:
    """Give `data` the entries and the device of `source`. No public call sets a device without moving the leaves."""
    data.clear_device_().update(source)
    if source.device is not None:
        data._set_device(source.device)


def replace_leaf(data: TensorDict, name: str, leaf: torch.Tensor) -> None:
    """Put `leaf` in the place of one like it. The public `set` checks it, which takes five times as long."""
    data._set_str(name, leaf, validated=True, inplace=False)


def version(tensor: torch.Tensor) -> int | None:
    """A count of in-place writes to `tensor`; inference tensors keep none."""
    return None if tensor.is_inference() else tensor._version


counted_writes = operator.attrgetter("_version")
"""The same, more quickly, for a tensor that is known to keep it."""


def places_of_limits(spec: Any) -> list[tuple[Any, str]]:
    """The attributes that change when `spec` gets another mask or other bounds."""
    bounds = [(spec, "space"), (spec.space, "_low"), (spec.space, "_high")]
    return bounds if type(spec.space) is ContinuousBox else [(spec, "mask")]


def limits_of(spec: Any) -> tuple[tuple[str, torch.Tensor | None], ...]:
    """The mask or the bounds that `spec` holds. The public `low` and `high` of a batched spec are new at each read."""
    space = spec.space
    return (("low", space._low), ("high", space._high)) if type(space) is ContinuousBox else (("mask", spec.mask),)


def holder(transform: Transform) -> Transform | EnvBase | None:
    """The `Compose` or env that directly holds `transform`. The public `container` skips every `Compose`."""
    reference = transform.__dict__["_container"]
    return reference and reference()


def set_holder(transform: Transform, new: Transform | EnvBase | None) -> None:
    """Unlike `set_container`, accept a transform that has a holder, and keep its cached parent."""
    transform.__dict__["_container"] = None if new is None else weakref.ref(new)


def set_stack(env: EnvBase, stack: Transform) -> None:
    """Unlike the `transform` setter, don't move `stack` to the env's device or change its mode."""
    env._transform = stack
    set_holder(stack, env)
    env.empty_cache()


class _CollectorReference(weakref.ref):
    """A weak reference that is pickled and copied as `None`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def set_collector(env: EnvBase, collector: Any) -> None:
    """Make `env.collector` give `collector`. After the public `register_collector`, `env` couldn't be pickled."""
    vars(env)["_collector"] = _CollectorReference(collector)


def load_float64_on_the_cpu() -> Hook:
    """A hook by which `torch.load` leaves float64 tensors on the CPU when its `map_location` is `mps`.

    A `map_location` function can't do that: it is given each storage's bytes, and not their dtype.
    """

    def rebuild(stock: Any, storage: Any, *layout: Any) -> Any:
        if storage.dtype in (torch.float64, torch.complex128) and storage._untyped_storage.device.type == "mps":
            storage._untyped_storage = storage._untyped_storage.cpu()  # In place, so that views go on sharing it.
        return stock(storage, *layout)

    return Hook(torch._utils, "_rebuild_tensor", rebuild)


def has_output_spec(env: EnvBase) -> bool:
    """Whether `env` has made its output spec, and not dropped it since."""
    return vars(env).get("_output_spec") is not None


def has_input_spec(env: EnvBase) -> bool:
    """Whether a `TransformedEnv` or a batch has made its input spec, which it does when it is first asked."""
    return vars(env).get("_input_spec") is not None


def wraps_a_library(cls: type) -> bool:
    """Whether envs of `cls` adapt another library's simulator. Those adapters share no public base class."""
    return issubclass(cls, _EnvWrapper)


def step_and_maybe_reset(env: EnvBase, data: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
    """The public method of that name, past a subclass's own and past a compiled one."""
    return EnvBase._step_and_maybe_reset(env, data)


def wrapped(env: EnvBase) -> Any:
    """The other library's env that `env` adapts."""
    return env._env


def takes_arrays(env: EnvBase) -> bool:
    """Whether a Gymnasium adapter turns actions into NumPy's, and leaves resets to TorchRL."""
    return env._convert_actions_to_numpy and not vars(env).get("_torchrl_native_autoreset")


def set_wrapped(env: EnvBase, inner: Any) -> None:
    """Have `env` adapt `inner`, whose spaces give the same specs."""
    env._env = inner


def render_options(pool: Any) -> dict[str, Any]:
    """What `envpool.make` has set on `pool` beside its config."""
    return {name: value for name, value in vars(pool).items() if name.startswith("_render_")}


def members_of(env: BatchedEnvBase) -> list[EnvBase]:
    """The envs of a `SerialEnv`, which it makes when it starts."""
    if env.is_closed:
        env.start()
    return env._envs


def last_resets(env: BatchedEnvBase) -> TensorDictBase | None:
    """The buffer in which a batched env of like members keeps what each gave at its last reset."""
    return env.shared_tensordict_parent if env._use_buffers and env._single_task else None


def change_creators_state(creator: Any, change: Callable[[Any], Any]) -> None:
    """Apply `change` to the state dict that an `EnvCreator` loads into each env."""
    creator._transform_state_dict = change(creator._transform_state_dict)


TRANSFORM_METHODS = {"step": "_step", "reset": "_reset", "inverse": "_inv_call"}
"""What an env calls on a transform for a step, for a reset, and to invert its input."""

AROUND_STEPS = ("_reset_env_preprocess", "_post_step_mdp_hooks")
"""What else it calls: before the simulator's reset, and between a step and the next."""


def call_simulator(env: EnvBase, role: str, data: TensorDictBase) -> TensorDictBase:
    """A `"step"` or a `"reset"` of `env`, as a wrapper of it calls that."""
    output = getattr(env, TRANSFORM_METHODS[role])(data)
    env._complete_done(env.full_done_spec, output)
    return output


def steps_plainly(env: EnvBase) -> bool:
    """Whether `env` leaves its resets to its caller, and does nothing between two steps."""
    hooks = None if isinstance(env, TransformedEnv) else env._post_step_mdp_hooks
    return hooks is None and not any(
        map(vars(env).get, ("_torchrl_native_autoreset", "_compiled_step_and_maybe_reset"))
    )


def carried_keys(env: EnvBase) -> list[NestedKey]:
    """The entries of a step's outcome that are the next step's input."""
    moves = env._step_mdp
    return [*moves.observation_keys, *moves.done_keys, *(key for key in moves.reward_keys if key in moves.state_keys)]


def check_reset(env: EnvBase, request: TensorDictBase, fresh: TensorDictBase) -> None:
    """Refuse an episode that has ended before its first step, unless `env` allows that."""
    env._reset_check_done(request.update(fresh.select(*env.done_keys)), fresh)


def ends_of_trajectories(env: EnvBase, outcome: TensorDictBase) -> torch.Tensor:
    """For each member, whether a collector starts another trajectory after `outcome`."""
    return _aggregate_end_of_traj(outcome, done_keys=env.done_keys)


def batch_options(env: BatchedEnvBase) -> dict[str, Any]:
    """The arguments that build `env` again, less its members and its devices. Several are kept under private names."""
    options = {
        "create_env_kwargs": env.create_env_kwargs,
        "shared_memory": env._share_memory,
        "memmap": env._memmap,
        "num_sub_threads": env.num_sub_threads,
    }
    if isinstance(env, ParallelEnv):
        options.update(mp_start_method=env._mp_start_method, daemon=env.daemon, consolidate=env.consolidate)
    return options


def make_idle(cast: Transform) -> None:
    """Have a `DeviceCastTransform` leave data on the CPU. Even then it would wait for the device twice a step."""
    cast.device = torch.device("cpu")
    cast._sync_device = cast._sync_orig_device_val = int


def holds_recent_frames(name: str) -> bool:
    """Whether a state dict's entry is only what `CatFrames` or `TimeMaxPool` remembers of the episode."""
    return "_cat_buffers" in name or "_maxpool_buffer" in name


def match_running_stats(norm: VecNormV2) -> None:
    """Give running statistics the dtype of their data, which is wider once a `DoubleToFloat` has given way."""
    if norm.stateful and norm._loc is not None:
        data = norm.parent.full_observation_spec.zero().update(norm.parent.full_reward_spec.zero())
        for stats in (norm._loc, norm._var):
            for key, value in list(stats.items(True, True)):
                if data[key].is_floating_point() and data[key].dtype != value.dtype:
                    stats.unlock_().set(key, value.to(data[key].dtype))


def running_stats(norm: Transform) -> list[TensorDictBase]:
    """The decayed means of the values and of their squares, and the counts, which a `VecNormV2` updates in place."""
    has_some = isinstance(norm, VecNormV2) and norm.stateful and norm._loc is not None
    return [norm._loc, norm._var, norm._count] if has_some else []


def set_running_stats(norm: VecNormV2, stats: Sequence[TensorDictBase]) -> None:
    norm._loc, norm._var, norm._count = stats


def ensure_running_stats(norm: VecNormV2) -> None:
    """Have a `VecNormV2` in an env make the tensors of its statistics, which it otherwise does at its first frame."""
    if norm.stateful and norm._loc is None:
        norm._maybe_stateful_init(norm.parent.full_observation_spec.zero().update(norm.parent.full_reward_spec.zero()))


def share_running_stats(norm: VecNormV2, other: VecNormV2) -> None:
    """Give `other` the very tensors that `norm` has for its keys, if they are like its own. No public call shares."""
    if not (running_stats(norm) and running_stats(other)):
        return
    shared = [stats.select(*other.in_keys) for stats in running_stats(norm)]
    pairs = [(shared[0][key], other._loc[key]) for key in other.in_keys]
    if all((ours.dtype, ours.shape) == (theirs.dtype, theirs.shape) for ours, theirs in pairs):
        set_running_stats(other, shared)


def apply_transform(transform: Transform, value: torch.Tensor) -> torch.Tensor:
    """What `transform` makes of the value of one of its keys. The public `forward` transforms all its keys."""
    return transform._apply_transform(value)


def invert_transform(transform: Transform, value: torch.Tensor) -> torch.Tensor:
    """The value that `transform` would turn into `value`."""
    return transform._inv_apply_transform(value)


def step_transform(transform: Transform, previous: TensorDictBase, data: TensorDictBase) -> TensorDictBase:
    """Run `transform` on the output of a step, as an env does. The public `forward` is for replay buffers."""
    return transform._step(previous, data)


def acts_on_actions(transform: Transform) -> bool:
    """Whether `transform` names keys of actions, or is the user's and has its own code for actions."""
    owner = type(transform)._inv_call.__module__.partition(".")[0]
    return bool(transform.in_keys_inv) or owner not in ("torchrl", "mps_transforms")


def acts_at_each_step(transform: Transform) -> bool:
    """Whether `transform` has its own code for steps, and not only for resets."""
    names = ("_call", "_step", "_inv_call")
    return any(getattr(type(transform), name) is not getattr(Transform, name) for name in names)


def forget_episode(transform: Transform) -> None:
    """Drop the frames that a copy of `transform` holds, and give a `TrajCounter` a count of its own."""
    for module in transform.modules():
        for name, _ in module.named_buffers(recurse=False):
            if holds_recent_frames(name):
                setattr(module, name, torch.nn.UninitializedBuffer())
        if isinstance(module, TrajCounter):
            module._make_shared_value()


def renew_counters(transforms: list[Transform]) -> None:
    """A `TrajCounter` keeps its count in shared memory, and comes out of a pickle with none."""
    for module in torch.nn.ModuleList(transforms).modules():
        if isinstance(module, TrajCounter) and module._traj_count is None:
            module._make_shared_value()


def batches(collector: Any) -> Iterator[TensorDictBase | None]:
    """What `iter(collector)` gives in TorchRL, except that an error doesn't shut the collector down."""
    collector._iteration_started = True
    writes_whole = collector.replay_write_mode == "trajectory"
    assembles = writes_whole and not getattr(collector, "_trajectory_writes_in_workers", False)
    return collector._iter_by_trajectories() if assembles or collector.trajs_per_batch else collector.iterator()


def set_policy(collector: Any, policy: Any) -> None:
    """Have `collector` wrap, compile and act with another policy. No public call does."""
    collector._setup_policy_and_weights(policy)


def lay_out_batch(collector: Any) -> None:
    """Have `collector` find its policy's outputs again. It drops in silence any that it didn't find at the start."""
    collector._maybe_make_final_rollout(make_rollout=collector._use_buffers)


def without_policy(collector: Any) -> dict[str, Any]:
    """The attributes of `collector`, less what `set_policy` makes, some of which can't be pickled."""
    made = ("_orig_policy_ref", "_wrapped_policy_uncompiled", "_wrapped_policy_maybe_compiled", "_policy_w_state_dict")
    return {name: value for name, value in vars(collector).items() if name not in made}


def start_episodes(collector: Any) -> None:
    """Reset the env of `collector`. The public `reset` builds on the last step's data, which may be half made."""
    collector._flush_trajectory_assembly()
    collector._make_carrier()


def reset_for_batch(collector: Any) -> None:
    """What `reset_at_each_iter=True` does."""
    collector._carrier.update(collector.env.reset())
    collector._start_new_trajectories()


def add_steps(collector: Any, batch: TensorDictBase) -> None:
    """Write `batch` to the replay buffer as `extend_buffer=False` does, and count it."""
    for step in batch.unbind(-1):
        collector.replay_buffer.add(step)
    collector._record_replay_write(batch.numel())


def process_counters(collector: Any) -> dict[str, Any]:
    """The counters of a multi-process collector, without its workers, and without a lock that a dead one may hold."""
    pool = {"traj_id": collector._traj_pool._traj_id.clone()}
    return {"frames": int(collector._frames), "iter": collector._iter, "traj_pool": pool}


def prefetches(buffer: ReplayBuffer) -> bool:
    """Whether samples are made on other threads. The `prefetch` argument has no public attribute."""
    return buffer._prefetch


def drop_prefetched(buffer: ReplayBuffer) -> None:
    """Wait for the samples that are being prefetched, and forget them."""
    while queue := vars(buffer).get("_prefetch_queue"):
        queue.popleft().exception()


def members(buffer: ReplayBuffer) -> Sequence[ReplayBuffer]:
    """The buffers of an ensemble."""
    return getattr(buffer, "_rbs", None) or ()


def contents(storage: Any) -> Any:
    """The tensors or the list that `storage` keeps its frames in, the unwritten ones too."""
    return vars(storage).get("_storage")


def set_contents(storage: Any, frames: Any) -> None:
    """Replace what `contents` gives. No public call moves a storage."""
    storage._storage = frames


def pins_memory(buffer: ReplayBuffer) -> bool:
    """Whether `buffer` was made with `pin_memory=True`."""
    return buffer._pin_memory


def pin_no_memory(buffer: ReplayBuffer) -> None:
    buffer._pin_memory = False


def is_being_built(buffer: ReplayBuffer) -> bool:
    """Whether TorchRL is still making the parts of `buffer`. It calls public methods meanwhile."""
    return any(frame.f_code.co_name == "_init" and frame.f_locals.get("self") is buffer for frame in _frames())


def generator_of(buffer: ReplayBuffer) -> torch.Generator | None:
    """The generator that `buffer` was given, and that its state dict holds."""
    return vars(buffer).get("_rng")


def draw_with(buffer: ReplayBuffer, generator: torch.Generator) -> None:
    """Unlike `set_rng`, give `generator` only to the parts that draw."""
    for part in (buffer.storage, buffer.sampler, buffer.writer):
        part._rng = generator


def transform_sample(transforms: Sequence[Transform], data: Any) -> Any:
    """`data` after `transforms`, run as a buffer runs them: on a plain tensor, none takes it for a keyword's value."""
    is_tensordict = is_tensor_collection(data)
    with _set_dispatch_td_nn_modules(is_tensordict):
        for transform in transforms:
            data = transform(data)
    return data


def is_asked_by_a_trainer() -> bool:
    """Whether the property that calls this is being read by the constructor of one of TorchRL's trainers."""
    asker = sys._getframe(2)
    return asker.f_code.co_name == "__init__" and asker.f_globals["__name__"].startswith("torchrl.trainers.algorithms")


def background_job() -> str | None:
    """What TorchRL started this thread for, if it did: its threads begin in a private function, and users' don't."""
    for frame in reversed(_frames()):
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        if module.startswith(("threading", "concurrent.")) or (module.startswith("torch") and "<" in code.co_qualname):
            continue  # The thread's own start, and decorators.
        return code.co_qualname if module.startswith("torchrl.") and re.match("_[a-z]", code.co_name) else None
    return None


def is_saving_a_checkpoint() -> bool:
    """Whether TorchRL's `Checkpoint` is asking for a state dict. It passes no argument, and has no hook to say so."""
    return any(frame.f_globals.get("__name__") == "torchrl.checkpoint._checkpoint" for frame in _frames())


def _frames() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]


def dispatch_table() -> str:
    """The YAML that PyTorch's operators are built from. Only a macOS build registers the MPS kernels that it lists."""
    return resources.files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text("utf-8")


GLOBAL_HOOKS = torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks
"""The tables of what runs around the `forward` of every module."""


def tables_beside_forward(module: Any) -> list[Any]:
    """The tables of a module's hooks that have no bearing on its `forward`, or that change only along with another."""
    tables = vars(module).items() if isinstance(module, torch.nn.Module) else ()
    return [table for name, table in tables if re.match("_.*(backward|state_dict|with_kwargs|always_called)", name)]


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether anything runs before or after the `forward` of `module`."""
    return any((module._forward_hooks, module._forward_pre_hooks, *GLOBAL_HOOKS, module._compiled_call_impl))


def parts_of(sequence: Any) -> list[Any]:
    """The modules of a `TensorDictSequential`, whether it keeps them in a list or by name."""
    return list(sequence._module_iter())


def runs_every_part(sequence: Any) -> bool:
    """Whether a `TensorDictSequential` does no more than call its parts in turn."""
    return getattr(sequence, "_requires_sample", True) and not (
        sequence.partial_tolerant or sequence._select_before_return
    )


def calls_by_position(wrapper: Any) -> bool:
    """Whether a `TensorDictModule` calls its module with its inputs in order, and writes all outputs in place."""
    special = wrapper._kwargs is not None or wrapper.method or wrapper.method_kwargs or wrapper._get_kwargs
    return not special and wrapper.inplace is True and wrapper.out_keys == wrapper.out_keys_source


def has_own_generator(sampler: Any) -> bool:
    """Whether a probabilistic module swaps the global random generator for another while it samples."""
    return any(getattr(sampler, name, None) is not None for name in ("_generator", "_generator_key"))


def update_policy_by_call(evaluator: Any) -> None:
    """Have an `Evaluator` take a function as the policy's weights, and call it on the thread that evaluates."""
    backend: Any = weakref.proxy(evaluator._backend)
    stock = type(evaluator._backend)._load_weights

    def load_weights(weights: dict[str, Any], direct: bool = False) -> None:
        backend._policy = weights.pop("policy")()
        stock(backend, weights, direct)

    backend._load_weights = load_weights


def between_inferences(collector: Any, update: Callable[[], Any]) -> None:
    """Call `update` while the inference thread of an `AsyncBatchedCollector` doesn't use the policy."""
    collector._server.update_model(lambda model: update())


def trajectory_counter(collector: Any) -> tuple[Any, torch.Tensor]:
    """The lock and the next free id, which workers share."""
    pool = collector._traj_pool
    return pool.lock, pool._traj_id


def open_workers(collector: Any) -> dict[int, Any]:
    """By index, the worker processes that TorchRL hasn't closed. Any question to a closed one raises."""
    return {index: worker for index, worker in enumerate(getattr(collector, "procs", ())) if not worker._closed}


def is_compiled(value: object) -> bool:
    """Whether `value` came from `torch.compile` or `torch.jit`. The class of the first has no public name."""
    return isinstance(value, torch._dynamo.OptimizedModule | torch.jit.ScriptModule)


def as_policy(policy: Any, env: EnvBase) -> Any:
    """`policy` as a function of a tensordict, wrapped as `env.rollout` wraps a plain module."""
    return _make_compatible_policy(policy, env.observation_spec, env=env, fast_wrap=True)


def add_policy_transforms(env: EnvBase, policy: Any) -> None:
    """Append what `auto_register_policy_transforms=True` would, early enough to place the policy's inputs."""
    for transform in missing_policy_transforms(env, policy):
        env.append_transform(transform)


def missing_policy_transforms(env: EnvBase, policy: Any) -> list[Transform]:
    """An `InitTracker` and the primers of `policy`, as far as `env` lacks them."""
    return _compute_missing_env_transforms(env, policy)


TRACING_ERRORS = (GuardOnDataDependentSymNode, torch._dynamo.exc.UserError)
"""What `torch.export` raises for code that branches on a value or on the size of the batch."""


def forget_input_shapes(program: Any, inputs: list[Any]) -> None:
    """Give each size of these inputs a symbol of its own, but the first's batch. `module()` checks all others."""
    for node in inputs:
        example = node.meta["val"]
        shapes, sizes = example.fake_mode.shape_env, list(example.shape)
        for dim in range(node is inputs[0], example.ndim):
            size = sizes[dim].node.hint if isinstance(sizes[dim], torch.SymInt) else sizes[dim]
            source = torch._dynamo.source.ConstantSource(f"{node.name}_{dim}")
            symbol = shapes.create_symbol(size, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
            sizes[dim] = shapes.create_symintnode(symbol, hint=size, source=source)
            program.range_constraints[symbol] = shapes.var_to_range[symbol]
        with example.fake_mode:
            node.meta["val"] = example.new_empty(sizes)
    program._guards_code = []


@contextlib.contextmanager
def ray_on_loopback() -> Iterator[None]:
    """Within the block, a Ray that starts binds to loopback and has no API server.

    With the dashboard and usage statistics off, that server's only work is to ask cloud metadata addresses which
    cloud this is, and there is no setting against it. The loopback flag is read when Ray is imported.
    """
    with (
        mock.patch("ray._private.node.Node.start_api_server"),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        yield


def ray_actor_id(actor: Any) -> str:
    """The id by which Ray's errors name an actor."""
    return actor._actor_id.hex()


def removes_its_inputs(transform: Transform) -> bool:
    """Whether `transform` is a stock one that deletes its `in_keys` from the data."""
    if isinstance(transform, envs.RenameTransform):
        return not transform.create_copy
    return isinstance(transform, envs.CatTensors | envs.Stack) and transform._del_keys
