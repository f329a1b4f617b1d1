"""Random calls on an env and on a buffer, made side by side on stock `mps` and under the switch."""

import contextlib
import copy

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from stock_kit import BUFFERS, ENVS, assert_alike, filled, frames, seeded, seen, steer
from torchrl import envs

from mps_transforms import install

pytestmark = pytest.mark.only_on("mps")
SETTINGS = settings(
    max_examples=25, stateful_step_count=10, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)


class SideBySide(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.sides, self.turn = [{}, {}], 0

    def both(self, call):
        """`call` gets the variables of one side's program."""
        self.turn, results = self.turn + 1, []
        for way, variables in zip((contextlib.nullcontext, install), self.sides, strict=True):
            with way():
                torch.manual_seed(self.turn)
                results.append(seen(call(variables)))
        assert_alike(results[1], results[0])


class EnvCalls(SideBySide):
    @initialize(kind=st.sampled_from(list(ENVS)))
    def build(self, kind):
        self.both(lambda it: it.update(env=(env := seeded(kind)), data=env.reset()))

    @rule()
    def reset(self):
        self.both(lambda it: it.update(data=it["env"].reset()))

    @rule(seed=st.integers(0, 9))
    def seed(self, seed):
        self.both(lambda it: it["env"].set_seed(seed))
        self.reset()

    @rule(gain=st.sampled_from([1.0, -2.0]))
    def step(self, gain):
        def call(it):
            steer()(it["data"])["action"].data.mul_(gain)
            stepped, it["data"] = it["env"].step_and_maybe_reset(it["data"])
            return stepped

        self.both(call)

    @rule(steps=st.integers(1, 4), stops=st.booleans())
    def rollout(self, steps, stops):
        self.both(lambda it: it["env"].rollout(steps, steer(), break_when_any_done=stops))
        self.reset()

    @rule(
        make=st.sampled_from(
            [lambda: envs.RewardScaling(1.0, 2.0), lambda: envs.ClipTransform("observation", high=0.5)]
        )
    )
    def append(self, make):
        self.both(lambda it: it.update(env=it["env"].append_transform(make())))
        self.reset()

    @rule()
    def wrap(self):
        self.both(lambda it: it.update(env=envs.TransformedEnv(it["env"], auto_unwrap=False)))

    @rule()
    def load(self):
        self.both(lambda it: it["env"].load_state_dict(copy.deepcopy(it["env"].state_dict())))

    @invariant()
    def same_data_specs_and_calls(self):
        self.both(lambda it: (it["data"], it["env"], getattr(it["env"], "__dict__", {}).get("calls")))


class BufferCalls(SideBySide):
    @initialize(kind=st.sampled_from(list(BUFFERS)))
    def build(self, kind):
        self.kind = kind
        self.both(lambda it: it.update(buffer=filled(kind)))

    @rule(count=st.integers(1, 6))
    def extend(self, count):
        self.both(lambda it: it["buffer"].extend(frames(self.turn, count)))

    @rule()
    def add_and_edit(self):
        def call(it):
            index = it["buffer"].add(frame := frames(self.turn, 1)[0].clone())
            frame["x"] += 5
            return index

        self.both(call)

    @rule(index=st.sampled_from([0, 3, slice(1, 3)]))
    def edit_a_read(self, index):
        self.both(lambda it: it["buffer"][index]["next", "reward"].mul_(2))

    @rule(index=st.integers(0, 3))
    def assign(self, index):
        self.both(lambda it: it["buffer"].__setitem__(index, it["buffer"][3 - index].clone()))

    @precondition(lambda self: "prefetching" not in self.kind)  # Those have drawn ahead.
    @rule()
    def sample(self):
        self.both(lambda it: it["buffer"].sample())

    @rule()
    def load(self):
        self.both(lambda it: it["buffer"].load_state_dict(copy.deepcopy(it["buffer"].state_dict())))

    @invariant()
    def same_frames(self):
        self.both(lambda it: it["buffer"][: len(it["buffer"])])


TestEnvCalls, TestBufferCalls = EnvCalls.TestCase, BufferCalls.TestCase
TestEnvCalls.settings = TestBufferCalls.settings = SETTINGS
