"""The passage between a face and its host: the host with a cast after it."""

from __future__ import annotations

import operator
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.data import Composite, TensorSpec
from torchrl.envs import EnvBase, TransformedEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from .. import _upstream
from .._builder.pipeline import Pipeline
from .._builder.ready_env import ReadyEnv
from .._transfer.devices import CPU
from .._transfer.layers import layers
from .._transfer.twins import twins_of
from .._transforms.casts import SafeDeviceCast

_Leaves = dict[NestedKey, TensorSpec]


class Bridge(ReadyEnv):
    """Has the specs of `host` on `device`, and takes a step's or a reset's data there and back."""

    def __init__(self, host: EnvBase, device: torch.device) -> None:
        super().__init__(host, Pipeline())
        cast = [SafeDeviceCast(device)]
        self.transform.hold(cast, cast)
        self.__dict__.update(followed=(None, None), theirs={}, ours={})

    def follow_specs(self, leaves_too: bool = False) -> None:
        """Take the host's specs again if it has new ones. With `leaves_too`, pass edits on in both directions."""
        host = self.base_env
        if leaves_too and isinstance(host, TransformedEnv) and not _upstream.has_output_spec(host):
            return  # It has dropped its specs, and can't make new ones before its normalisers have statistics.
        if not _upstream.has_input_spec(simulator := layers(host)[-1]):
            _renew_specs(simulator)
        specs = host.input_spec, host.output_spec
        is_same = all(map(operator.is_, specs, self.followed))
        if is_same and leaves_too:
            self._pass_edits_down()
            is_same = not _edited(_leaves_of(host), self.theirs) and self.is_spec_locked == host.is_spec_locked
        if not is_same:
            self.empty_cache()
            self.set_spec_lock_(host.is_spec_locked)
            self.__dict__.update(followed=specs, theirs=_leaves_of(host), ours=_leaves_of(self))

    def _pass_edits_down(self) -> None:
        host, ours = self.base_env, _leaves_of(self)
        if edited := _edited(ours, self.ours):
            was_locked = host.is_spec_locked
            host.set_spec_lock_(False)
            for side, *key in edited:
                if (leaf := ours.get((side, *key))) is None:
                    del getattr(host, side)[tuple(key)]
                else:
                    getattr(host, side)[tuple(key)] = leaf.to(CPU)
            host.set_spec_lock_(was_locked)

    @torch.compiler.disable
    def cross_step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The host's `_step`. One that the program has put on the object has run already, on the face."""
        host, given = self.base_env, self.transform.inv(tensordict)
        output = type(host)._step(host, given)
        return self.transform._step(given, host._complete_done(host.full_done_spec, output))

    @torch.compiler.disable
    def cross_reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        """The host's `_reset`, with all of the caller's keys."""
        host = self.base_env
        given = None if tensordict is None else self.transform._reset_env_preprocess(tensordict.copy())
        output = host._complete_done(host.full_done_spec, type(host)._reset(host, given, **kwargs))
        return self.transform._reset(output.empty() if given is None else given, output)

    def draw(self, rand_action: Any, tensordict: TensorDictBase | None) -> TensorDictBase:
        """A random action, drawn on the CPU, so that a seed gives the actions of a program that runs there."""
        twins_of(self).follow(on_device=False)
        host = self.base_env
        drawn = rand_action(host, None if tensordict is None else self.transform.inv(tensordict.exclude("next")))
        actions = self.transform.cast.crossing.to_device(drawn.select(*host.action_keys))
        return actions if tensordict is None else tensordict.update(actions)


def _renew_specs(batch: Any) -> None:
    """A batch drops its specs as it closes. On the CPU it can't make them again, because it has locked their source."""
    if isinstance(batch, BatchedEnvBase) and not isinstance(batch.meta_data, list):
        batch.meta_data.specs = batch.meta_data.specs.clone()


def _leaves_of(env: EnvBase) -> _Leaves:
    """A lazy stack makes its leaves anew at each look, so it is left out."""

    def walk(spec: Any, path: tuple[str, ...]) -> _Leaves:
        if type(spec) is not Composite:
            return {} if spec is None or isinstance(spec, Composite) else {path: spec}
        return {key: leaf for name, part in spec.items() for key, leaf in walk(part, (*path, name)).items()}

    return walk(env.input_spec, ("input_spec",)) | walk(env.output_spec, ("output_spec",))


def _edited(now: _Leaves, before: _Leaves) -> list[NestedKey]:
    return [key for key in now | before if now.get(key) is not before.get(key)]
