"""Gymnasium envs for `processes=`: how a helper makes one, and what stands for it in the parent.

Importing this imports Gymnasium, and no PyTorch.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from .spaces import readable

_DESCRIPTION = ("observation_space", "action_space", "metadata", "render_mode", "spec")


class Maker:
    """Makes envs like `example`, by `function` or else by its id. A helper lacks what the program has registered."""

    def __init__(self, function: Callable[[], Any] | None, example: Any) -> None:
        spec = example.unwrapped.spec
        self._make = function or functools.partial(gymnasium.make, spec.id, disable_env_checker=True, **spec.kwargs)
        self._spec: Any = spec and gymnasium.registry.get(spec.id)
        if self._spec and isinstance(self._spec.entry_point, str):
            self._spec = dataclasses.replace(self._spec, entry_point=load_env_creator(self._spec.entry_point))

    def __call__(self) -> Any:
        if self._spec:
            gymnasium.registry.setdefault(self._spec.id, self._spec)
        return readable(self._make())


class Member(gymnasium.Env):
    """The env at `index` of `blocks`, which is like `example`. Its attributes are read and set where it lives."""

    def __init__(self, blocks: Any, index: int, example: Any) -> None:
        vars(self).update({name: getattr(example, name) for name in _DESCRIPTION}, _place=(blocks, index))

    def step(self, action: Any) -> Any:
        return *self._call("step", action)[:4], {}

    def reset(self, **kwargs: Any) -> Any:
        return self._call("reset", **kwargs)[0], {}

    def render(self) -> Any:
        return self._call("render")

    def close(self) -> None:
        self._place[0].close()

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._place[0].one("call", self._place[1], name, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        kind, value = ("absent", None) if name.startswith("_") else self._place[0].one("read", self._place[1], name)
        if kind == "absent":
            raise AttributeError(f"The env has no attribute {name!r}.")
        return functools.partial(self._call, name) if kind == "method" else value

    def __setattr__(self, name: str, value: Any) -> None:
        self._call("set_wrapper_attr", name, value)
