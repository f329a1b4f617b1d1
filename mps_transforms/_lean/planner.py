"""A collector's plan, kept from batch to batch for as long as all that it was made from stays as it is."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torchrl.envs import EnvBase, SerialEnv

from .. import _upstream
from .._acting.links import Links, table_of
from .._transforms.norm import normalisers
from .plan import Plan, plan
from .recording import Recordings
from .values import Unsupported

_EACH_BATCH = ("_holders", "latest")  # What an acting env and a normaliser write anew, and no plan reads.


class Planner:
    def __init__(self) -> None:
        self._recordings = Recordings()
        self._last: tuple[list[Any], Links, list[tuple[Tensor, int]], Plan] | None = None

    def plan(self, env: Any, policy: Any) -> Plan | Unsupported:
        given = [id(env), id(policy), env.transform.cast.crossing.simulator]
        if self._last is not None and self._holds(given, *self._last):
            self._recordings.doubt()
            return self._last[-1]
        self._last = None
        if isinstance(found := plan(env, policy, self._recordings), Plan):
            modules = [*_modules_of(env), *(policy.modules() if isinstance(policy, nn.Module) else ())]
            stats = [each for norm in normalisers(modules) if norm.initialized for each in (norm.loc, norm.scale)]
            self._last = given, Links(_tables_of(modules)), [(each, each.data_ptr()) for each in stats], found
        return found

    def _holds(self, given: list[Any], before: list[Any], links: Links, memory: list[Any], last: Plan) -> bool:
        is_same = given == before and links.hold() and all(each.data_ptr() == place for each, place in memory)
        return is_same and self._recordings.libraries.hold() and all(each.hold_again() for each in last.parts.settings)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


def _modules_of(env: EnvBase) -> list[Any]:
    batches = [each for each in env.modules() if type(each) is SerialEnv]
    return [
        *env.modules(),
        *(it for each in batches for member in _upstream.members_of(each) for it in _modules_of(member)),
    ]


def _tables_of(modules: list[Any]) -> list[Any]:
    """All that `plan` reads of `modules`: their attributes, their lists and tables of hooks, and their classes."""
    held = [value for each in modules for name, value in vars(each).items() if name not in _EACH_BATCH]
    classes = {base for each in modules for base in type(each).__mro__[:-1]}
    tables = [each for each in held if isinstance(each, dict | list)]
    return [*modules, *map(vars, modules), *tables, *_upstream.GLOBAL_HOOKS, *map(table_of, classes)]
