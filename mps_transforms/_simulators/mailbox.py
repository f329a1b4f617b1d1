"""Messages between two processes that take turns. This imports no PyTorch."""

from __future__ import annotations

import mmap
import os
import select
import struct
import time

_HEADER = struct.Struct("QQ")  # A message's number and its length. It is small enough to be written and read at once.
_SECONDS_TO_SPIN = 0.01  # The next step comes sooner than this, and waking from sleep would take a good part of a step.


class Mailbox:
    """Messages go through a memory map of an unlinked temporary file, so nothing is left behind.

    A header on the socket announces each message. Both arguments are file descriptors that the two processes share.
    """

    def __init__(self, socket: int, file: int) -> None:
        self._socket = socket
        self._file = file
        self._memory: mmap.mmap | bytearray = bytearray()
        self._poll = select.poll()
        self._poll.register(socket, select.POLLIN)

    def send(self, number: int, message: bytes) -> None:
        if len(message) > len(self._memory):
            os.ftruncate(self._file, max(2 * len(message), os.fstat(self._file).st_size))
            self._memory = mmap.mmap(self._file, 0)
        self._memory[: len(message)] = message
        os.write(self._socket, _HEADER.pack(number, len(message)))

    def receive(self) -> tuple[int, bytes]:
        """Wait for the next message, and return its number and its bytes. `EOFError` means the other end has closed."""
        spin_until = time.monotonic() + _SECONDS_TO_SPIN
        while time.monotonic() < spin_until and not self._poll.poll(0):
            pass
        header = os.read(self._socket, _HEADER.size)
        if not header:
            raise EOFError
        number, length = _HEADER.unpack(header)
        if length > len(self._memory):
            self._memory = mmap.mmap(self._file, 0)
        return number, bytes(self._memory[:length])

    def has_message(self, seconds: float) -> bool:
        """Whether a message arrives within `seconds`. It is left for `receive`."""
        return bool(self._poll.poll(1000 * seconds))
