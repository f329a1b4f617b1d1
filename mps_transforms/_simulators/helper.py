"""A helper: a process that steps one block of a batch. This file has both its sides, and imports no PyTorch."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import pickle
import select
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from typing import Any

import cloudpickle

# Messages between two processes that take turns. This imports no PyTorch.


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


_PROGRAM = f"""
import sys
socket, file, parent, *sys.path[:] = sys.argv[1:]
from {__name__} import serve
serve(int(socket), int(file), int(parent))
"""
_SECONDS_TO_CLOSE = 10
_SECONDS_TO_FINISH_A_STEP = 2


class Helper:
    """The parent's side of a helper. `name` describes the helper in errors.

    The helper is a new Python, which imports neither the user's script nor PyTorch. It runs in a session of its own,
    so Ctrl-C doesn't reach it. A request is a pickled pair of a command and its arguments, which `serve` carries out.

    Attributes:
        close: Ends the helper. It is also called when this object is dropped, and at exit.
    """

    def __init__(self, name: str) -> None:
        ours, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile() as file:  # The file is the memory that messages go through.
            shared = theirs.fileno(), file.fileno()
            command = [sys.executable, "-I", "-c", _PROGRAM, *map(str, (*shared, os.getpid(), *sys.path))]
            self._process = subprocess.Popen(command, pass_fds=shared, stdin=subprocess.DEVNULL, start_new_session=True)
            descriptors = ours.detach(), os.dup(file.fileno())
        self._mailbox = Mailbox(*descriptors)
        self._name = f"{name} (process {self._process.pid})"
        self._request_number = 0
        self._owes_an_answer = False
        self.close = weakref.finalize(self, _end, self._process, descriptors, os.getpid())

    def can_answer(self) -> bool:
        """Whether the helper is alive and not stuck. After an interruption, it has a moment to finish its last step."""
        is_idle = not self._owes_an_answer or self._mailbox.has_message(_SECONDS_TO_FINISH_A_STEP)
        return is_idle and self._process.poll() is None

    def ask(self, request: bytes) -> None:
        """Send `request`, and return at once."""
        if self._owes_an_answer:
            # An interruption has left the last answer unread, and the helper may still write it over our message.
            # An empty request uses no shared memory, and its answer shows that the helper is idle again.
            self._send(b"")
            self._receive()
        self._owes_an_answer = True
        self._send(request)

    def answer(self) -> Any:
        """Wait for the result of the last request. An exception in the helper is raised here, with its traceback."""
        reply = self._receive()
        self._owes_an_answer = False
        return unpack_reply(reply, self._name)

    def _send(self, request: bytes) -> None:
        self._request_number += 1
        try:
            self._mailbox.send(self._request_number, request)
        except ConnectionError:
            raise self._death() from None

    def _receive(self) -> bytes:
        try:
            while True:
                number, reply = self._mailbox.receive()
                if number == self._request_number:
                    return reply
        except (EOFError, ConnectionError):
            raise self._death() from None

    def _death(self) -> RuntimeError:
        return RuntimeError(
            f"{self._name.capitalize()} has died with status {self._process.wait()}. "
            "Make the env again, with processes=1 to see a crash of the simulator here."
        )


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
        process.wait(_SECONDS_TO_CLOSE)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def serve(socket_descriptor: int, file_descriptor: int, parent: int) -> None:
    """The helper's side: answer requests until the parent closes the socket.

    The command `"start"` makes the block, and `"trial"` runs one env for the parent to compare with its own. Any other
    command names a method of the block.
    """
    from .block import Block
    from .trial import run_trial

    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    mailbox = Mailbox(socket_descriptor, file_descriptor)
    block: Block | None = None

    def carry_out(request: bytes) -> Any:
        nonlocal block
        command, arguments = pickle.loads(request)
        if command == "start":
            block = Block(*arguments)
            return None
        if command == "trial":
            return run_trial(*arguments)
        return getattr(block, command)(*arguments)

    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            number, request = mailbox.receive()
            reply = pack_reply(carry_out, request) if request else b""
            sys.stdout.flush()
            mailbox.send(number, reply)
    if block is not None:
        block.close()


def _exit_with_parent(parent: int) -> None:
    """End this process soon after its parent, even if a simulator is stuck and the socket is never read again."""
    while os.getppid() == parent:
        time.sleep(0.5)
    time.sleep(1)  # An idle helper has seen the socket close, and is closing its simulators.
    os._exit(1)


def pickle_call(command: str, function: Any, arguments: Any) -> bytes:
    """A request that carries the user's function for `map_simulators`, and the arguments for each simulator."""
    try:
        return cloudpickle.dumps((command, (function, arguments)))
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"map_simulators can't send its function or values to another process: {error}. "
            "Let the function use only its arguments and plain data."
        ) from error


def pack_reply(function: Any, *arguments: Any) -> bytes:
    """Call `function`, and pickle its result, or else its exception and the traceback."""
    try:
        return pickle.dumps((function(*arguments), None), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        trace = traceback.format_exc()
        try:
            return pickle.dumps((pickle.loads(pickle.dumps(error)), trace))
        except Exception:  # Not every exception survives pickling.
            return pickle.dumps((RuntimeError(f"{type(error).__name__}: {error}"), trace))


def unpack_reply(reply: bytes, sender: str) -> Any:
    """Return the result in a reply from `pack_reply`, or raise the exception in it."""
    result, trace = pickle.loads(reply)
    if trace is not None:
        result.add_note(f"It was raised in {sender}:\n{trace}")
        raise result
    return result
