import warnings

import pytest
import torch
from device import DEVICE
from kit import on_cpu, ready
from tensordict import TensorDict
from torchrl import envs
from torchrl.data import Bounded, Composite, Unbounded

from mps_transforms import ObservationNorm, diagnose, mps_ready


class Camera(envs.EnvBase):
    """Noise, with a corner that all but stands still until `lit` is set."""

    def __init__(self, shape=(3, 8, 8), key="pixels"):
        super().__init__()
        self.observation_spec = Composite({key: Bounded(0, 255, shape)})
        self.action_spec, self.lit = Unbounded(1), False

    def _reset(self, tensordict):
        ((key, spec),) = self.observation_spec.items()
        image = torch.rand(spec.shape)
        image.view(-1)[0] = 1.0 if self.lit else image.view(-1)[0] * 1e-6
        return TensorDict({key: image})

    def _step(self, tensordict):
        return self._reset(None).update(self.full_reward_spec.zero()).update(self.full_done_spec.zero())

    def _set_seed(self, seed):
        pass


@pytest.mark.parametrize(
    ("spec", "transforms", "pooled"),
    [
        (Unbounded((9, 8, 3), dtype=torch.uint8), [], (3,)),
        (Bounded(0, 255, (6, 6)), [], ()),
        (Bounded(0, 1, (3, 6, 6)), [], (3, 1, 1)),
        (Unbounded((3, 6, 6)), [lambda: envs.GrayScale(["pixels"]), lambda: envs.CatFrames(2, -3)], (2, 1, 1)),
        (Bounded(0, 1, (40, 40)), [], (40, 40)),
        (Unbounded((3, 40, 40)), [], (3, 40, 40)),
        (Unbounded((128,), dtype=torch.uint8), [], (128,)),
    ],
)
def test_an_image_is_known_by_its_spec_and_not_by_its_name_or_size(spec, transforms, pooled):
    (camera := Camera()).observation_spec = Composite(pixels=spec)
    stack = [*(make() for make in transforms), norm := ObservationNorm(in_keys=["pixels"])]
    assert ready(camera, *stack).transform[-2] is norm and norm.loc.shape == pooled


@pytest.mark.parametrize(("shape", "pooled"), [((3, 8, 8), (3, 1, 1)), ((8, 8, 3), (3,)), ((8, 8), ())])
@pytest.mark.parametrize("batched", [False, True])
def test_calibrating_unasked_pools_over_the_image(shape, pooled, batched):
    env = ready(envs.SerialEnv(2, lambda: Camera(shape)) if batched else Camera(shape), normalize=["pixels"])
    assert env.transform[0].loc.shape == pooled
    assert env.transform[0](TensorDict(pixels=torch.ones(shape)))["pixels"].abs().max() < 3


def test_statistics_for_each_pixel_load_warn_once_and_are_a_finding():
    saved = ready(Camera(), normalize=["pixels"])
    saved.init_stats(20, reduce_dim=0)
    env = ready(Camera(), normalize=["pixels"])
    env.load_state_dict(saved.state_dict())
    assert env.transform[0].loc.equal(saved.transform[0].loc) and env.transform[0].loc.shape == (3, 8, 8)
    (finding,) = diagnose(env, device=DEVICE).findings
    env.base_env.lit = True
    with pytest.warns(RuntimeWarning, match=r"'pixels' reaches [\d,]{7,} .*init_stats") as caught:
        env.rollout(3)
    assert len(caught) == 1 and finding.kind == "per-pixel"
    exec(finding.repair, namespace := {"env": env, "mps_ready": mps_ready})
    assert diagnose(namespace["env"], device=DEVICE).ok and on_cpu(namespace["env"].reset())["pixels"].max() < 3


def test_the_warning_comes_for_each_key_and_not_for_a_specs_bounds():
    norm = ObservationNorm(0.0, 1e6, in_keys=["a", "b", "c"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        norm.transform_observation_spec(Composite(a=envs.GymEnv("Pendulum-v1").action_spec))
        assert not caught
        for _ in range(2):
            norm(TensorDict(a=torch.ones(2), b=-torch.ones(9, 9), c=torch.zeros(2)))
    assert [str(warning.message).split()[0] for warning in caught] == ["'a'", "'b'"]


@pytest.mark.parametrize("through", [lambda env: env, lambda env: env.transform, lambda env: env.transform[-1]])
@pytest.mark.parametrize(
    "arguments",
    [
        {"num_iter": 6, "reduce_dim": 0},
        {"num_iter": 6, "cat_dim": 0, "reduce_dim": [-1, -2, -4], "keep_dims": (-1, -2)},
        {"num_iter": 6, "cat_dim": -4, "reduce_dim": (-4, 2, 3), "keep_dims": [2, 3], "key": "pixels"},
        {"num_iter": 6, "cat_dim": 0, "reduce_dim": [0, 1, 2, 3]},
    ],
    ids=str,
)
def test_a_stock_init_stats_line_gives_the_stock_statistics(through, arguments):
    stock = envs.TransformedEnv(Camera(), envs.ObservationNorm(in_keys=["pixels"], standard_normal=True))
    ours = ready(Camera(), envs.ObservationNorm(in_keys=["pixels"], standard_normal=True))
    for target in (stock.transform, through(ours)):
        torch.manual_seed(0)
        target.init_stats(**arguments)
    torch.testing.assert_close(ours.transform[0].state_dict(), stock.transform.state_dict())


def test_one_frame_is_enough_for_an_image_and_a_cast_without_a_normaliser_says_so():
    env = ready(Camera(), normalize=["pixels"])
    env.init_stats(1, reduce_dim=(0, 1, 2, 3))
    assert env.transform[0].scale.item() == pytest.approx(12**-0.5, abs=0.03)
    with pytest.raises(TypeError, match="no ObservationNorm comes before it"):
        ready(Camera()).transform[-1].init_stats(10)
