"""The private names of other libraries that the package reads, writes, calls, overrides or patches.

Each row has a function that makes a live object, and the private names that such an object must have. A release of
TorchRL that renames one then fails in test_upstream.py, with that name. The same file refuses a name that is not here.
"""

import importlib
import multiprocessing

import torch
from kit import Wide
from tensordict import TensorDict
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
)
from torchrl import collectors, data, envs, objectives, trainers


def module(name):
    return lambda: importlib.import_module(name)


def linear():
    return TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])


def pendulum():
    return envs.GymEnv("Pendulum-v1")


def started(env):
    env.rollout(2)
    return env


def collector():
    made = collectors.Collector(pendulum, linear(), frames_per_batch=2, auto_register_policy_transforms=False)
    made.next()
    return made


def multi_collector():
    made = collectors.MultiSyncCollector([pendulum], frames_per_batch=2)
    made.next()
    made.shutdown()
    return made


def batched_collector():
    made = collectors.AsyncBatchedCollector([pendulum], policy=linear(), frames_per_batch=2)
    made.shutdown()
    return made


def evaluator():
    made = collectors.Evaluator(pendulum(), linear(), max_steps=2)
    made.shutdown()
    return made


def buffer():
    made = data.ReplayBuffer(storage=data.LazyTensorStorage(2), batch_size=1, prefetch=1)
    made.extend(torch.ones(2))
    return made


def sampler():
    return ProbabilisticTensorDictModule(["loc"], ["action"])


def locked_tensordict():
    made = TensorDict(a={"b": torch.ones(1)}).lock_()
    made.flatten_keys()
    return made


def running_norm():
    return started(envs.TransformedEnv(Wide(), envs.VecNormV2(["observation"]))).transform


PRIVATE_NAMES = {
    # PyTorch
    "torch": (module("torch"), "_C _dynamo _tensor_str _utils"),
    "torch._C": (
        module("torch._C"),
        "_AutoDispatchBelowAutograd _SetExcludeDispatchKeyGuard _accelerator_synchronizeDevice _dispatch_has_kernel "
        "_dispatch_has_kernel_for_dispatch_key _only_lift_cpu_tensors _set_only_lift_cpu_tensors",
    ),
    "torch._C._nn": (lambda: torch._C._nn, "_parse_to"),
    "torch._tensor_str": (module("torch._tensor_str"), "_str_intern"),
    "torch._utils": (module("torch._utils"), "_rebuild_tensor"),
    "torch.utils": (module("torch.utils"), "_python_dispatch _pytree"),
    "the hooks of all modules": (module("torch.nn.modules.module"), "_global_forward_hooks _global_forward_pre_hooks"),
    "Tensor": (lambda: torch.ones(1), "_version"),
    "TypedStorage": (lambda: torch.ones(1)._typed_storage(), "_untyped_storage"),
    "an operator": (lambda: torch.ops.aten.add.Tensor, "_op_dk"),
    "Module": (
        lambda: torch.nn.Linear(1, 1),
        "_apply _buffers _compiled_call_impl _forward_hooks _forward_pre_hooks _load_from_state_dict _modules "
        "_parameters _save_to_state_dict",
    ),
    "ExportedProgram": (lambda: torch.export.export(torch.nn.Tanh(), (torch.ones(1),)), "_guards_code"),
    # tensordict
    "TensorDict": (
        locked_tensordict,
        "_cache _last_op _maybe_names _new_unsafe _set_device _set_str _to _values_list",
    ),
    "tensordict.nn.utils": (module("tensordict.nn.utils"), "_set_dispatch_td_nn_modules"),
    "TensorDictModule": (linear, "_get_kwargs _kwargs"),
    "TensorDictSequential": (lambda: TensorDictSequential(linear()), "_module_iter _select_before_return"),
    "ProbabilisticTensorDictModule": (sampler, "_generator _generator_key"),
    "ProbabilisticTensorDictSequential": (
        lambda: ProbabilisticTensorDictSequential(linear(), sampler()),
        "_requires_sample",
    ),
    # TorchRL's envs and transforms
    "torchrl.envs.common": (module("torchrl.envs.common"), "_EnvWrapper"),
    "torchrl.envs.utils": (module("torchrl.envs.utils"), "_aggregate_end_of_traj _make_compatible_policy"),
    "torchrl.modules.utils.utils": (module("torchrl.modules.utils.utils"), "_compute_missing_env_transforms"),
    "the bounds of a spec": (lambda: data.Bounded(0, 1, (1,)).space, "_high _low"),
    "EnvBase": (
        lambda: started(Wide()),
        "_collector _complete_done _input_spec _output_spec _post_step_mdp_hooks _reset _reset_check_done "
        "_reset_proc_data _set_seed _simple_done _step _step_and_maybe_reset _step_mdp",
    ),
    "GymWrapper": (pendulum, "_convert_actions_to_numpy _env _make_specs"),
    "TransformedEnv": (lambda: envs.TransformedEnv(Wide()), "_make_input_spec _transform"),
    "SerialEnv": (
        lambda: started(envs.SerialEnv(1, Wide)),
        "_envs _memmap _share_memory _single_task _use_buffers",
    ),
    "ParallelEnv": (lambda: envs.ParallelEnv(1, Wide), "_mp_start_method"),
    "EnvCreator": (lambda: envs.EnvCreator(Wide), "_transform_state_dict"),
    "Transform": (
        envs.Transform,
        "_apply_transform _call _check_batched_worker_compat _container _inv_apply_transform _inv_call _parent _reset "
        "_reset_env_preprocess _reset_on_native_autoreset _step",
    ),
    "Compose": (envs.Compose, "_rebuild_up_to"),
    "CatTensors": (lambda: envs.CatTensors(["a"]), "_del_keys"),
    "DeviceCastTransform": (lambda: envs.DeviceCastTransform("cpu"), "_sync_device"),
    "TrajCounter": (envs.TrajCounter, "_make_shared_value _traj_count"),
    "VecNormV2": (running_norm, "_count _loc _maybe_stateful_init _var"),
    # TorchRL's collectors
    "Collector": (
        collector,
        "_carrier _final_rollout _flush_trajectory_assembly _frames _ignore_rb _iter _iter_by_trajectories "
        "_iteration_started _make_carrier _maybe_make_final_rollout _maybe_set_truncated _orig_policy_ref "
        "_policy_output_keys _policy_w_state_dict _record_replay_write _record_stepped_frames "
        "_setup_policy_and_weights _should_use_random_frames _start_new_trajectories _traj_pool _use_buffers "
        "_weight_update_lock _wrapped_policy _wrapped_policy_maybe_compiled _wrapped_policy_uncompiled",
    ),
    "a pool of trajectory ids": (lambda: collector()._traj_pool, "_traj_id"),
    "MultiSyncCollector": (multi_collector, "_frames _iter _traj_pool _trajectory_writes_in_workers"),
    "AsyncBatchedCollector": (batched_collector, "_server"),
    "Evaluator": (evaluator, "_backend _prepare_weights_dict"),
    "an evaluator's thread": (lambda: evaluator()._backend, "_load_weights _policy"),
    # TorchRL's replay buffers and learners
    "ReplayBuffer": (buffer, "_init _pin_memory _prefetch _prefetch_queue _rng _sample _transform"),
    "ReplayBufferEnsemble": (lambda: data.ReplayBufferEnsemble(buffer(), buffer()), "_rbs"),
    "Storage": (lambda: buffer().storage, "_rng _storage"),
    "LossModule": (lambda: objectives.LossModule, "_apply"),
    "Trainer": (lambda: trainers.Trainer, "_pre_steps_log_hook _process_optim_batch_hook"),
    # Python
    "sys": (module("sys"), "_current_frames _getframe"),
    "os": (module("os"), "_exit"),
    "a named tuple": (lambda: importlib.import_module("platform").uname(), "_fields"),
    "Process": (multiprocessing.Process, "_closed"),
}

# Objects have these only in some states, or only while Ray runs. The source of this module must still name them.
NAMED_IN_SOURCE = {
    "torchrl.envs.common": "_compiled_step_and_maybe_reset _torchrl_native_autoreset",
    "torchrl.envs.transforms._device": "_sync_orig_device_val",
    "torchrl.collectors.distributed.ray": "_weight_sync_initialized",
    "ray.actor": "_actor_id",
}
