"""Whatever is done to a policy or its collector, in whatever order, the next batch has the policy's own actions."""

import copy
import io

import pytest
import torch
from device import CPU, DEVICE
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from kit import acting, interrupted_at, ready
from policies import EDITS, Editable

from mps_transforms import make_collector


class Counted(Editable):
    def __init__(self):
        super().__init__()
        self.calls, self.steps = 0, torch.zeros((), device=DEVICE)

    def forward(self, observation):
        self.calls += 1
        self.steps += 1
        return super().forward(observation)


class Collecting(RuleBasedStateMachine):
    workers = None

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.collector, self.saved = self.make(acting(Counted())), None

    def make(self, policy):
        return make_collector(ready("Pendulum-v1"), policy, frames_per_batch=2, num_collectors=self.workers)

    @property
    def net(self):
        return self.collector.policy.module

    @rule(name=st.sampled_from(list(EDITS)), value=st.sampled_from([0.0, 0.5, -1.0]))
    def edit(self, name, value):
        with torch.no_grad():
            EDITS[name](self.net, value)

    @rule(
        name=st.sampled_from(list(EDITS)),
        line=st.integers(1, 120).map(lambda root: root**2),
        error=st.sampled_from([KeyboardInterrupt, MemoryError]),
    )
    def edit_and_interrupt(self, name, line, error):
        self.edit(name, 2.0)
        with interrupted_at(line, error):
            self.collector.next()
        self.edit(name, 0.25)

    @rule()
    def replace_the_policy(self):
        self.collector.policy = acting(Counted())

    @precondition(lambda self: not self.workers)
    @rule()
    def go_on_with_a_copy(self):
        self.collector = copy.deepcopy(self.collector)

    @rule()
    def save(self):
        torch.save(self.collector.state_dict(), file := io.BytesIO())
        self.saved = file.getvalue()

    @precondition(lambda self: self.saved)
    @rule(into_a_new_collector=st.booleans())
    def load(self, into_a_new_collector):
        state = torch.load(io.BytesIO(self.saved), weights_only=True)
        weights, own = state["policy_state_dict"], self.collector.policy.state_dict()
        if {name: each.shape for name, each in weights.items()} != {name: each.shape for name, each in own.items()}:
            return  # Its layers have been replaced since.
        if into_a_new_collector:
            self.collector.shutdown()
            self.collector = self.make(self.collector.policy)
        self.collector.load_state_dict(state)
        torch.testing.assert_close(self.collector.state_dict()["policy_state_dict"], weights)

    @invariant()
    def the_actions_are_the_policys(self):
        calls, batch = self.net.calls, self.collector.next()
        assert self.net.steps.item() == self.net.calls and (self.workers or self.net.calls >= calls + 2)
        with torch.no_grad():
            expected = self.net(batch["observation"])
        torch.testing.assert_close(batch["action"].to(CPU), expected.to(CPU), atol=1e-4, rtol=1e-4)

    def teardown(self):
        self.collector.shutdown()


class CollectingInAWorker(Collecting):
    workers = 1


def run(machine, examples):
    seeded = settings(max_examples=examples, stateful_step_count=20, derandomize=True, deadline=None, database=None)
    # Shrinking a failure would take many minutes.
    run_state_machine_as_test(machine, settings=settings(seeded, phases=[Phase.generate], report_multiple_bugs=False))


def test_in_one_process():
    run(Collecting, 15)


@pytest.mark.timeout(900)  # It starts some 40 workers in turn, and a spawn takes seconds.
@pytest.mark.usefixtures("start_method")
def test_with_a_worker():
    run(CollectingInAWorker, 8)
