"""A block of Gymnasium envs, and the helper process that steps one. This imports no PyTorch."""

from __future__ import annotations

import contextlib
import pickle
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .mailbox import Mailbox


class Block:
    """`count` envs that `make` makes. The same class serves the parent's own."""

    def __init__(self, make: Callable[[], Any], count: int) -> None:
        self._envs = [make() for _ in range(count)]

    def step(self, actions: Sequence[Any]) -> tuple[Any, ...]:
        """The observations, the rewards and the two flags."""
        results = [env.step(action) for env, action in zip(self._envs, actions, strict=True)]
        observations, rewards, terminated, truncated, _ = zip(*results, strict=True)
        rewards = tuple(0 if each is None else each for each in rewards)
        return rows(observations), rows(rewards), rows(terminated), rows(truncated)

    def reset(self, indices: Sequence[int]) -> Any:
        return rows([self._envs[index].reset()[0] for index in indices])

    def call(self, index: int, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self._envs[index].get_wrapper_attr(name)(*args, **kwargs)

    def read(self, index: int, name: str) -> tuple[str, Any]:
        """What kind of attribute `name` is, and its value."""
        if not self._envs[index].has_wrapper_attr(name):
            return "absent", None
        return ("method", None) if callable(value := self._envs[index].get_wrapper_attr(name)) else ("value", value)

    def close(self) -> None:
        for env in self._envs:
            env.close()


def rows(values: Sequence[Any]) -> Any:
    """One flat row for each of `values`, under each of their keys if they have any."""
    if isinstance(values[0], Mapping):
        return {key: rows([each[key] for each in values]) for key in values[0]}
    try:
        return np.array(values).reshape(len(values), -1)
    except ValueError:  # Such as a reward that is a number for one member, and an array for another.
        return np.array([np.ravel(each) for each in values])


def joined(parts: Sequence[Any]) -> Any:
    """The `rows` of several blocks as one."""
    if isinstance(parts[0], dict):
        return {key: joined([each[key] for each in parts]) for key in parts[0]}
    return np.concatenate(parts)


def serve(socket: int, file: int, parent: int) -> None:
    """A helper's life. Its first request makes the block, and it ends with its parent's end of `socket`."""
    mailbox, block = Mailbox(socket, file), None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            number, request = mailbox.receive(parent)
            try:
                if request and block is None:
                    block, result = Block(*pickle.loads(request)), None
                elif request:
                    name, args = pickle.loads(request)
                    result = getattr(block, name)(*args)
                reply = request and pickle.dumps((result, None), pickle.HIGHEST_PROTOCOL)
            except Exception as error:
                reply = pickle.dumps((_sendable(error), traceback.format_exc()))
            sys.stdout.flush()
            mailbox.send(number, reply)
    if block is not None:
        block.close()


def _sendable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
