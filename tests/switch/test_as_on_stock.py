"""Every public method and property of TorchRL's envs, buffers and collectors, on stock `mps` and under the switch."""

import copy
import functools

import gymnasium
import pytest
import torch
from device import DEVICE
from stock_kit import BUFFERS, ENVS, as_on_stock, filled, frames, pendulum, public_names, seeded, seen, steer
from tensordict import TensorDict
from torchrl import collectors, envs
from torchrl import data as rl

from mps_transforms import install

pytestmark = pytest.mark.only_on("mps")


def acted(env):
    return steer()(env.reset())


def played(env):
    return env.rollout(5, steer(), break_when_any_done=False)


def drawn(value):
    """Random actions come from the CPU's generator, which is one of the two exceptions."""
    return seen(value, values=False)


def unlocked_edit(env):
    env.set_spec_lock_(False)
    env.observation_spec["extra"] = rl.Unbounded((*env.shape, 2), device=DEVICE)
    return env.set_spec_lock_(True), envs.TransformedEnv(env, auto_unwrap=False)


def registered(env):
    type(env).register_gym("Again-v0", entry_point=lambda: env, backend="gymnasium")
    return gymnasium.registry.pop("Again-v0").id


ENV_READS = """
action_key action_keys auto_complete_done_specs batch_dims batch_locked batch_size collector device done_key done_keys
done_keys_groups is_closed is_spec_locked ndim observation_keys reset_keys reward_key reward_keys run_type_checks
shape specs state_keys transform
""".split()  # noqa: SIM905
ENV_READS += [name for name in public_names(envs.EnvBase) if name.removesuffix("_unbatched").endswith("_spec")]
ENV_CALLS = {
    **{name: lambda env, name=name: getattr(env, name)() for name in ("cardinality", "eager", "empty_cache", "eval")},
    **{name: lambda env, name=name: getattr(env, name)() for name in ("fake_tensordict", "ndimension", "numel")},
    "all_actions": lambda env: envs.GymEnv(
        "CartPole-v1", categorical_action_encoding=True, device=DEVICE
    ).all_actions(),
    "add_truncated_keys": lambda env: (env.add_truncated_keys(), played(env)),
    "any_done": lambda env: (bool(env.any_done(data := env.reset())), data),
    "append_transform": lambda env: played(env.append_transform(envs.RewardScaling(1.0, 2.0))),
    "auto_specs_": lambda env: env.auto_specs_(steer()),
    "check_env_specs": lambda env: env.check_env_specs(),
    "close": lambda env: (env.reset(), env.close(), env.is_closed, env),
    "compile": lambda env: played(env.compile(warmup=99)),
    "configure_parallel": lambda env: envs.SerialEnv(2, pendulum).configure_parallel(use_buffers=False),
    "insert_transform": lambda env: played(env.insert_transform(0, envs.RewardScaling(1.0, 2.0))),
    "load_state_dict": lambda env: (env.load_state_dict(copy.deepcopy(env.state_dict())), played(env)),
    "make_parallel": lambda env: type(env).make_parallel(pendulum, num_envs=1, serial_for_single=True),
    "maybe_reset": lambda env: env.maybe_reset(env.reset().apply(lambda x: x | True if x.dtype == torch.bool else x)),
    "rand_action": lambda env: drawn((env.rand_action(), env.rand_action(env.reset()))),
    "rand_step": lambda env: drawn(env.rand_step(env.reset())),
    "register_collector": lambda env: (env.register_collector(held := steer()), env.collector is held),
    "register_gym": registered,
    "reset": lambda env: (env.reset(), env.reset(TensorDict(tag=torch.ones(*env.shape, 1), batch_size=env.shape))),
    "rollout": lambda env: (played(env), env.rollout(4, steer(), storing_device="cpu")),
    "set_missing_tolerance": lambda env: (env.set_missing_tolerance(True), played(env)),
    "set_seed": lambda env: (env.set_seed(3), played(env)),
    "set_spec_lock_": unlocked_edit,
    "state_dict": lambda env: (played(env), list(env.state_dict())),
    "step": lambda env: env.step(acted(env)),
    "step_and_maybe_reset": lambda env: env.step_and_maybe_reset(acted(env)),
    "step_mdp": lambda env: env.step_mdp(env.step(acted(env))),
    "train": lambda env: env.train(),
    "to": lambda env: (env.to(DEVICE) is env, seen(env.to("cpu").reset(), values=False), played(env.to(DEVICE))),
}


@pytest.mark.parametrize("kind", ENVS)
def test_what_an_env_says_of_itself(kind):
    def program():
        env, found = seeded(kind), {}
        for name in ENV_READS:
            try:
                found[name] = getattr(env, name)
            except (AttributeError, LookupError) as error:
                found[name] = type(error).__name__
        return found

    as_on_stock(program)


@pytest.mark.parametrize("name", ENV_CALLS)
def test_a_method_of_an_env(name):
    def program(kind):
        return ENV_CALLS[name](env := seeded(kind)), vars(env).get("calls")

    kinds = [kind for kind in ENVS if (name, kind) != ("to", "batch")]  # Stock TorchRL frees an upload's source there.
    assert sum(as_on_stock(functools.partial(program, kind), may_fail=True) for kind in kinds)


def first(buffer):
    return torch.tensor([0], device=DEVICE)


def patched(buffer, method):
    buffer.empty(), buffer.set_writer(rl.TensorDictRoundRobinWriter(track_generations=True)), buffer.extend(frames(0))
    generation = buffer.writer.generations_of(torch.tensor([0]))
    return getattr(buffer, method)(index=first(buffer), generation=generation, patch={"x": frames(9, 1)["x"]})


class Exporter:
    def to_external(self, data, *args, **kwargs):
        return data


def reloaded(save, load):
    def program(buffer, folder):
        getattr(buffer, save)(folder), buffer.extend(frames(4)), getattr(buffer, load)(folder)
        return buffer.extend(frames(8))

    return program


BUFFER_READS = "batch_size dim_extend initialized is_alive sampler service_backend storage transform write_count writer"
BUFFER_CALLS = {
    **{name: lambda buffer, _, name=name: getattr(buffer, name)() for name in ("can_sample", "empty", "next", "stats")},
    **{name: lambda buffer, _, name=name: getattr(buffer, name)() for name in ("read_all_in_order", "synchronize")},
    **{save: reloaded(save, load) for save, load in (("dumps", "loads"), ("dump", "load"), ("save", "load"))},
    **{load: reloaded("dumps", load) for load in ("loads", "load")},
    "add": lambda buffer, _: buffer.add(frames(4)[0]),
    "append_transform": lambda buffer, _: buffer.append_transform(
        lambda data: data.set("y", data["x"].is_mps * data["x"])
    ).sample(),
    "as_dataset": lambda buffer, _: next(iter(buffer.as_dataset())),
    "client": lambda buffer, _: buffer.client() is buffer,
    "export": lambda buffer, _: buffer.export(Exporter()),
    "extend": lambda buffer, _: buffer.extend(frames(4, 10)),
    "insert_transform": lambda buffer, _: buffer.insert_transform(0, envs.RenameTransform(["x"], ["y"])).sample(),
    "load_state_dict": lambda buffer, _: (
        buffer.load_state_dict(copy.deepcopy(buffer.state_dict())),
        buffer.add(frames(4)[0]),
    ),
    "mark_update": lambda buffer, _: buffer.mark_update(first(buffer)),
    "query": lambda buffer, _: [
        each.data for each in buffer.query(lambda each: each.reward.sum() > buffer[0]["x"] + 2)
    ],
    "register_load_hook": lambda buffer, _: buffer.register_load_hook(lambda data: data),
    "register_save_hook": lambda buffer, _: buffer.register_save_hook(lambda data: data),
    "sample": lambda buffer, _: (buffer.sample(), buffer.sample(return_info=True)),
    "set_": lambda buffer, _: buffer.set_("x", frames(4)["x"]),
    "set_at_": lambda buffer, _: buffer.set_at_("x", frames(4, 1)["x"], first(buffer)),
    "set_rng": lambda buffer, _: (buffer.set_rng(torch.Generator(DEVICE)), buffer.sample()),
    "set_sampler": lambda buffer, _: (buffer.set_sampler(rl.RandomSampler()), seen(buffer.sample(), values=False)),
    "set_storage": lambda buffer, _: buffer.set_storage(rl.TensorStorage(frames(4))),
    "set_writer": lambda buffer, _: (
        buffer.empty(),
        buffer.set_writer(rl.TensorDictRoundRobinWriter()),
        buffer.extend(frames(4)),
    ),
    "share": lambda buffer, _: buffer.share(False) is buffer,
    "shutdown": lambda buffer, _: buffer.shutdown(),
    "start": lambda buffer, _: buffer.start() is buffer,
    "state_dict": lambda buffer, _: list(buffer.state_dict()),
    "update_": lambda buffer, _: buffer.update_(frames(4).select("x")),
    "update_if_present": lambda buffer, _: patched(buffer, "update_if_present").updated,
    "update_priority": lambda buffer, _: buffer.update_priority(first(buffer), torch.ones(1, device=DEVICE)),
    "wait_until_sampleable": lambda buffer, _: buffer.wait_until_sampleable(2, timeout=1),
    "write_all": lambda buffer, _: buffer.write_all(frames(4)),
}
BUFFERS_ELSEWHERE = {"as_remote", "submit_update_if_present"}  # A Ray actor; a thread, which stock mps can't have.


def test_an_update_from_a_thread_is_made_on_the_cpu():
    with install():
        assert patched(buffer := filled("on mps"), "submit_update_if_present").result().updated.all()
    assert buffer[0]["x"].is_mps and buffer[0]["x"].item() == 9


@pytest.mark.parametrize("kind", BUFFERS)
def test_what_a_buffer_says_of_itself(kind):
    as_on_stock(lambda: {name: getattr(filled(kind), name) for name in BUFFER_READS.split()})


@pytest.mark.parametrize("name", BUFFER_CALLS)
def test_a_method_of_a_buffer(name, tmp_path_factory):
    def program(kind):
        result = BUFFER_CALLS[name](buffer := filled(kind), tmp_path_factory.mktemp("buffer"))
        return result, buffer[: len(buffer)] if len(buffer) else None

    assert sum(as_on_stock(functools.partial(program, kind), may_fail=True) for kind in BUFFERS)


def updated(method):
    def program(collector):
        getattr(collector, method)(TensorDict.from_module(steer()).data * 0.5)
        return collector.next()

    return program


COLLECTOR_READS = """
is_running policy_version post_collect_hook pre_collect_hook profile_config replay_write_mode traj_format
trajs_per_batch trajs_per_write verbose worker_idx env frames_per_batch total_frames max_frames_per_traj
""".split()  # noqa: SIM905
COLLECTOR_CALLS = {
    **{name: lambda it, name=name: getattr(it, name)() for name in ("fake_tensordict", "get_policy_version", "next")},
    **{name: lambda it, name=name: getattr(it, name)() for name in ("increment_version", "disable_profile", "rollout")},
    "cascade_execute": lambda it: it.cascade_execute("env.fake_tensordict"),
    "get_distant_attr": lambda it: it.get_distant_attr("env.action_spec"),
    "get_model": lambda it: list(it.get_model("policy").parameters()),
    "getattr_env": lambda it: it.getattr_env("observation_spec"),
    "getattr_policy": lambda it: it.getattr_policy("in_keys"),
    "getattr_rb": lambda it: (setattr(it, "replay_buffer", filled("on mps")), it.getattr_rb("write_count")),
    "init_updater": lambda it: it.init_updater(),
    "iterator": lambda it: list(it.iterator()),
    "load_state_dict": lambda it: (it.next(), it.load_state_dict(it.state_dict()), it.next()),
    "map_fn": lambda it: it.map_fn("getattr_policy", [("in_keys",)]),
    "receive_weights": updated("receive_weights"),
    "reset": lambda it: (it.next(), it.reset(), it.next()),
    "set_post_collect_hook": lambda it: (it.set_post_collect_hook((batches := []).append), it.next(), batches),
    "set_seed": lambda it: (it.set_seed(5), it.reset(), it.next()),
    "shutdown": lambda it: (it.env.reset(), it.shutdown(), it.closed, setattr(it, "env", it.policy)),
    "state_dict": lambda it: sorted(it.state_dict()),
    "stats": lambda it: (it.next(), sorted(it.stats())),
    "update_policy_weights_": updated("update_policy_weights_"),
}
COLLECTORS_ELSEWHERE = {
    *("start", "pause", "async_shutdown"),  # Stock TorchRL would use the device from a second thread.
    *("weight_updater", "register_scheme_receiver", "get_cached_weights"),  # In test_collectors.py and test_base.py.
    *("enable_profile", "frames_per_batch_worker", "worker_policy_versions"),  # In tests/collectors/test_arguments.py.
}
COLLECTORS = {
    "env and policy there": lambda: {"create_env_fn": seeded("stack")},
    "device": lambda: {"create_env_fn": seeded("stack").to("cpu"), "device": DEVICE},
    "policy_device": lambda: {
        "create_env_fn": seeded("stack").to("cpu"),
        "policy_device": DEVICE,
        "no_cuda_sync": True,
    },
    "a batch of envs": lambda: {"create_env_fn": seeded("batch").to(DEVICE), "storing_device": "cpu"},
    "the same batch": lambda: {"create_env_fn": seeded("stack"), "return_same_td": True},
    "overrides": lambda: {"create_env_fn": seeded("moved wrapper"), "max_frames_per_traj": 3},
    "own": lambda: {"create_env_fn": seeded("own")},
}


def collector_of(kind):
    return collectors.Collector(policy=steer(), frames_per_batch=4, total_frames=12, **COLLECTORS[kind]())


@pytest.mark.parametrize("kind", COLLECTORS)
def test_what_a_collector_says_of_itself(kind):
    as_on_stock(lambda: [getattr(it, name) for it in [collector_of(kind)] for name in COLLECTOR_READS])


@pytest.mark.parametrize("name", COLLECTOR_CALLS)
def test_a_method_of_a_collector(name):
    def program(kind):
        return COLLECTOR_CALLS[name](collector := collector_of(kind)), vars(collector.env).get("calls")

    assert sum(as_on_stock(functools.partial(program, kind), may_fail=True) for kind in COLLECTORS)


@pytest.mark.parametrize(
    ("classes", "compared"),
    [
        ((envs.EnvBase, envs.TransformedEnv), {*ENV_READS, *ENV_CALLS, "forward", "set_state"}),
        ((rl.ReplayBuffer,), {*BUFFER_READS.split(), *BUFFER_CALLS, *BUFFERS_ELSEWHERE}),
        (
            (collectors.Collector, collectors.MultiSyncCollector, collectors.MultiAsyncCollector),
            {*COLLECTOR_READS, *COLLECTOR_CALLS, *COLLECTORS_ELSEWHERE},
        ),
    ],
)
def test_torchrl_has_no_public_name_that_is_not_compared(classes, compared):
    assert public_names(*classes) - compared == set()
