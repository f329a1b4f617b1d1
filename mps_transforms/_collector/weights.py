"""Weights in the forms that TorchRL's collectors take them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn

from .._builder.state import portable
from .._transfer.tensors import conform


def requested_updates(
    policy_or_weights: Any = None,
    *,
    weights: Any = None,
    policy: Any = None,
    policy_weights: Any = None,
    model_id: str | None = None,
    weights_dict: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """By model, the weights that the arguments of `update_policy_weights_` give, or `None` for its own."""
    given = [each for each in (policy_or_weights, weights, policy, policy_weights) if each is not None]
    if len(given) > 1 or (weights_dict is not None and (given or model_id is not None)):
        raise ValueError("Give the weights once: by position, as weights= or policy=, or as weights_dict= alone.")
    return dict(weights_dict) if weights_dict is not None else {model_id or "policy": given[0] if given else None}


def load_weights(model: Any, weights: Any) -> None:
    """Put a module's weights, a tensordict of them or a state dict into `model`, from any device."""
    if weights is not None and weights is not model:
        if not isinstance(model, nn.Module):
            raise TypeError(f"A {type(model).__name__} has no weights to replace. Load them into its network.")
        if isinstance(weights, nn.Module | TensorDictBase):
            _copy(TensorDict.from_module(weights) if not isinstance(weights, TensorDictBase) else weights, model)
        else:
            model.load_state_dict(portable(weights))
    announce_update(model)


def announce_update(model: Any) -> None:
    """Tell the modules that cache what their weights gave, as TorchRL does for its transformer."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if (mark := getattr(type(module), "mark_weight_update", None)) is not None:
            mark(module)


@torch.no_grad()
def _copy(weights: TensorDictBase, model: nn.Module) -> None:
    own, given = (dict(each.items(True, True)) for each in (TensorDict.from_module(model), weights))
    for key, value in given.items():
        if key not in own or own[key].shape != value.shape:
            raise ValueError(
                f"The weights hold {key!r}, of shape {tuple(value.shape)}, and the model has no such tensor. "
                "Give weights from a model of the same structure: TensorDict.from_module(model)."
            )
    for key, value in portable(given).items():
        own[key].data.copy_(conform(value, own[key].dtype, own[key].device))
