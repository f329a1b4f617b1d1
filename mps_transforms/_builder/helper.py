"""The parent's side of one helper process."""

from __future__ import annotations

import errno
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import weakref
from typing import Any

from .mailbox import Mailbox

_START = (
    "import sys; sys.path[:] = sys.argv[4:]; from mps_transforms._builder.block import serve; "
    "serve(*map(int, sys.argv[1:4]))"
)


class Helper:
    """A Python of its own, which imports neither the program nor PyTorch. Ctrl-C doesn't reach it."""

    def __init__(self, members: range) -> None:
        ours, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile() as file:
            shared = theirs.fileno(), file.fileno()
            command = [sys.executable, "-I", "-c", _START, *map(str, (*shared, os.getpid(), *sys.path))]
            self._process = subprocess.Popen(command, pass_fds=shared, stdin=subprocess.DEVNULL, start_new_session=True)
            descriptors = ours.detach(), os.dup(file.fileno())
        self._mailbox, self._number, self._is_busy = Mailbox(*descriptors), 0, False
        self._name = f"the helper for envs {members[0]} to {members[-1]} (process {self._process.pid})"
        self.close = weakref.finalize(self, _end, self._process, descriptors, os.getpid())

    def ask(self, request: bytes) -> None:
        """Send `request`. After an interruption, an empty one first finds the end of what went before."""
        if self._is_busy:
            self._exchange(b"")
            self._exchange(None)
        self._is_busy = True
        self._exchange(request)

    def answer(self) -> Any:
        reply = self._exchange(None)
        self._is_busy = False
        result, trace = pickle.loads(reply)
        if trace is not None:
            result.add_note(f"It was raised in {self._name}:\n{trace}")
            raise result
        return result

    def _exchange(self, request: bytes | None) -> bytes:
        """Send `request` or, with none, wait for the reply to the last."""
        try:
            if request is not None:
                self._number += 1
                self._mailbox.send(self._number, request)
                return b""
            while (reply := self._mailbox.receive())[0] != self._number:
                pass
            return reply[1]
        except (EOFError, ConnectionError):
            raise RuntimeError(
                f"{self._name.capitalize()} has died with status {self._process.wait()}. "
                "Make the env again, with processes=1 to see a crash of the simulator here."
            ) from None


def _end(process: subprocess.Popen[bytes], descriptors: tuple[int, int], owner: int) -> None:
    if os.getpid() != owner:  # A forked child has the finaliser too.
        return
    with socket.socket(fileno=descriptors[0]) as ours:
        try:
            ours.shutdown(socket.SHUT_RDWR)
        except OSError as error:
            if error.errno != errno.ENOTCONN:  # macOS raises this if the helper has closed its end already.
                raise
    os.close(descriptors[1])
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
