import pytest
import torch
from device import DEVICE
from tensordict.nn import TensorDictModule
from torchrl.envs import DeviceCastTransform, DoubleToFloat, DTypeCastTransform, RewardSum, StepCounter
from torchrl.envs.transforms import ModuleTransform

from mps_transforms import KeyedDeviceCast, SafeDeviceCast
from mps_transforms._envs.ordering import arrange


def encoder(device):
    return ModuleTransform(module=TensorDictModule(torch.nn.Linear(3, 3, device=device), ["a"], ["a"]))


def test_casts_give_way_and_the_rest_keeps_its_order():
    first, second, cast = RewardSum(), StepCounter(), SafeDeviceCast(DEVICE)
    given = [DoubleToFloat(), first, DeviceCastTransform(DEVICE), SafeDeviceCast("cpu"), second]
    assert arrange(given, cast) == [first, second, cast] and len(given) == 5


def test_a_cast_that_means_something_else_stays():
    kept = [DTypeCastTransform(torch.uint8, torch.float32), DoubleToFloat(in_keys=["a"], out_keys=["b"])]
    assert arrange(kept, SafeDeviceCast(DEVICE))[:-1] == kept


def test_data_is_narrowed_before_float32_parameters():
    first, network, cast = StepCounter(), encoder("cpu"), SafeDeviceCast(DEVICE)
    arranged = arrange([first, network], cast)
    assert arranged == [first, arranged[1], network, cast] and repr(arranged[1]) == "SafeDeviceCast(device=cpu)"


@pytest.mark.only_on("mps", "cuda")
def test_parameters_on_the_device_go_after_the_cast_with_all_that_follows():
    first, network, last, cast = StepCounter(), encoder(DEVICE), RewardSum(), SafeDeviceCast(DEVICE)
    assert arrange([first, network, last], cast) == [first, cast, network, last]
    with pytest.raises(ValueError, match="Leave keys= out"):
        arrange([network], KeyedDeviceCast(DEVICE, ["a"]))
