"""Messages between two processes that take turns. This imports no PyTorch."""

from __future__ import annotations

import mmap
import os
import select
import struct
import time

_BELL = struct.Struct("QQ")  # A message's number and its length, small enough to be written and read at once.
_AWAKE = 0.01  # Seconds. The next step comes sooner than that, and waking up would take a good part of one.


class Mailbox:
    """A message lies in `file`, which has no name and so outlives nobody. A note on `socket` says that it is there."""

    def __init__(self, socket: int, file: int) -> None:
        self._socket, self._file, self._bells = socket, file, select.poll()
        self._bells.register(socket, select.POLLIN)
        self._memory: mmap.mmap | bytearray = bytearray()

    def send(self, number: int, message: bytes) -> None:
        if len(message) > len(self._memory):
            os.ftruncate(self._file, max(2 * len(message), os.fstat(self._file).st_size))
            self._memory = mmap.mmap(self._file, 0)
        self._memory[: len(message)] = message
        os.write(self._socket, _BELL.pack(number, len(message)))

    def receive(self, parent: int | None = None) -> tuple[int, bytes]:
        """The next message. `EOFError` means that the other end has closed, or that `parent` has gone."""
        drowsy = time.monotonic() + _AWAKE
        while not self._bells.poll(0 if time.monotonic() < drowsy else 1000):
            if parent is not None and os.getppid() != parent:  # A process that it forked may hold the socket open.
                raise EOFError
        if not (bell := os.read(self._socket, _BELL.size)):
            raise EOFError
        number, length = _BELL.unpack(bell)
        if length > len(self._memory):
            self._memory = mmap.mmap(self._file, 0)
        return number, bytes(self._memory[:length])
