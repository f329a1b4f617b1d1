"""`diagnose` names what the device refuses, wherever the policy is, and nothing that it runs."""

import contextlib
import itertools

import pytest
import torch
from device import DEVICE
from diagnosis_kit import Apply, Noise, actor, run_repair
from torch import nn
from torch.nn import functional

from mps_transforms import diagnose, install, mps_ready
from mps_transforms._diagnosis.kernels import operators_without_mps_kernel

pytestmark = pytest.mark.only_on("mps")
BEFORE_2_16 = torch.__version__ < "2.16"


def through(layer, call=lambda layer, x: layer(x), shape=(1, 6, 4)):
    """A policy in which `layer` gets data of `shape`."""
    net = Apply(lambda self, x: call(self.inner, x.expand(shape)).sum().view(1))
    net.inner = layer
    return actor(net)


def first(layer, x):
    return layer(x)[0]


def encoder(**options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1, **options)


def packed(layer, x):
    return layer(nn.utils.rnn.pack_padded_sequence(x, [6], batch_first=True))[0].data


def padded(layer, x):
    return layer(x, src_key_padding_mask=torch.arange(6, device=x.device)[None] > 3)


INNER = "policy.module.inner"
CASES = {  # The policy, and the place that is refused, if one is.
    "attention, dropout": (lambda: through(encoder()), BEFORE_2_16 and f"{INNER}.layers[0].self_attn"),
    "attention, eval": (lambda: through(encoder()).eval(), None),
    "attention by function": (
        lambda: through(None, lambda _, x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1)),
        BEFORE_2_16 and "policy.module",
    ),
    "attention with weights": (lambda: through(nn.MultiheadAttention(4, 2, 0.1), lambda f, x: f(x, x, x)[0]), None),
    "lstm": (lambda: through(nn.LSTM(4, 3), first), None),
    "lstm, projected": (lambda: through(nn.LSTM(4, 3, proj_size=2), first), INNER),
    "lstm, projected and packed": (lambda: through(nn.LSTM(4, 3, proj_size=2), packed), None),
    "pool, even": (lambda: through(nn.AdaptiveAvgPool2d((3, None))), None),
    "pool, uneven": (lambda: through(nn.AdaptiveAvgPool2d(4)), BEFORE_2_16 and INNER),
    "pool, one dimension": (lambda: through(nn.AdaptiveAvgPool1d(3)), BEFORE_2_16 and INNER),
    "pool, maximum": (lambda: through(nn.AdaptiveMaxPool2d(4)), None),
    "resize by area": (lambda: through(nn.Upsample(3, mode="area")), BEFORE_2_16 and INNER),
    "bernoulli": (lambda: through(None, lambda _, x: x.clone().bernoulli_(x.sigmoid())), None),
    "bernoulli, broadcast": (lambda: through(None, lambda _, x: x.clone().bernoulli_(x[0].sigmoid())), "policy.module"),
}


def findings(policy, device):
    return diagnose(mps_ready(Noise(), device=device), policy.to(device)).findings


@pytest.mark.parametrize("case", CASES)
def test_the_finding_and_the_device_agree(case):
    make, where = CASES[case]
    for device in ("cpu", DEVICE):
        assert [(each.kind, each.where) for each in findings(make(), device)] == ([("refused", where)] if where else [])
    assert diagnose(Noise(), make(), device="cpu").ok
    outcome = pytest.raises(RuntimeError, match=r"\[refused\]") if where else contextlib.nullcontext()
    with outcome, install(), torch.no_grad():
        mps_ready(Noise(), device=DEVICE).rollout(2, make().to(DEVICE))


def test_every_size_of_pooling_is_judged_as_the_device_does():
    for size in itertools.product((1, 4, 6, 12), (2, 3, 4, 8)):
        try:
            refused = functional.adaptive_avg_pool2d(torch.ones(1, 6, 4, device=DEVICE), size) is None
        except RuntimeError:
            refused = True
        assert diagnose(Noise(), through(nn.AdaptiveAvgPool2d(size))).ok != refused, size


def test_the_repairs_remove_the_findings():
    policy = through(encoder())
    for finding in findings(policy, DEVICE):
        run_repair(finding, policy=policy)
    assert findings(policy, DEVICE) == []
    assert findings(through(nn.AdaptiveAvgPool2d(4), lambda pool, x: pool(x.cpu()).to(x.device)), DEVICE) == []


def test_a_policy_trains_after_the_pass_without_a_gradient():
    cache = []

    def scaled(_, x):
        cache[:] = [x.new_ones(1)] if not torch.is_grad_enabled() else cache
        return x * (cache[0] if cache else 1)

    policy = through(None, scaled)
    assert diagnose(Noise(), policy).ok and len(cache) == 1
    policy(Noise().reset())["action"].backward()
    assert policy.module.layer.bias.grad.tolist() == [24]


@pytest.mark.parametrize("device", ["cpu", DEVICE], ids=str)
def test_an_encoders_look_at_its_padding(device):
    (finding,) = findings(through(encoder().requires_grad_(False), padded).eval(), device)
    assert finding.kind == "no-kernel" and "enable_nested_tensor=False" in finding.repair
    assert findings(through(encoder(enable_nested_tensor=False), padded).eval(), device) == []


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("narrow_copy", lambda x: torch.narrow_copy(x, 1, 0, 2)),
        ("_stack", lambda x: torch._stack([x.detach()])),
        ("native_channel_shuffle", lambda x: torch.native_channel_shuffle(x.detach(), 2)),
        ("linalg__powsum", lambda x: torch.ops.aten.linalg__powsum(x.detach(), 2)),
    ],
)
def test_a_composite_beside_the_cpus_kernel_works(name, call):
    assert name not in operators_without_mps_kernel()
    for device in ("cpu", DEVICE):
        assert findings(through(None, lambda _, x: call(x)), device) == []


def test_a_composite_of_a_missing_kernel_does_not():
    assert "mode" in operators_without_mps_kernel()
