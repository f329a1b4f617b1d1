"""A *helper*: a child process that steps some of the Gymnasium envs of a `SimulatorBatch`, this package's vector env.

The envs of one process are a `Block`. `Helper` is the parent's side, `serve` is the child's, and they take turns to
send messages through a `Mailbox`. The collectors' worker processes reuse the last three functions, which pickle a
request and its reply. This module imports no PyTorch, so that a helper starts quickly and stays small.
"""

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

# What a helper runs. It takes the parent's `sys.path`, so that it finds the same modules.
_PROGRAM = f"""
import sys
socket, file, parent, *sys.path[:] = sys.argv[1:]
from {__name__} import serve
serve(int(socket), int(file), int(parent))
"""

_HEADER = struct.Struct("QQ")  # A message's number and its length. It is small enough to be written and read at once.

# A receiver polls for this long before it sleeps. The next step usually comes sooner, and waking from sleep would take
# a good part of a step.
_SECONDS_TO_SPIN = 0.01
_SECONDS_TO_CLOSE = 10
_SECONDS_TO_FINISH_A_STEP = 2
_SECONDS_BETWEEN_PARENT_CHECKS = 0.5
_SECONDS_TO_OUTLIVE_PARENT = 1


class Helper:
    """The parent's side of a helper. `name` describes the helper in errors.

    The helper is a new interpreter, which imports neither the user's script nor PyTorch. It has its own Unix session,
    so Ctrl-C doesn't reach it. A request is a pickled pair of a command and its arguments, which `serve` carries out.
    Requests are numbered, so that a late reply to an interrupted request can be told apart and dropped.

    Attributes:
        close: Ends the helper. It is also called when this object is garbage-collected, and at exit.
    """

    def __init__(self, name: str) -> None:
        parent_socket, child_socket = socket.socketpair()
        with child_socket, tempfile.TemporaryFile() as file:  # The file is the memory that messages go through.
            inherited = child_socket.fileno(), file.fileno()
            arguments = [str(value) for value in (*inherited, os.getpid(), *sys.path)]
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-c", _PROGRAM, *arguments],
                pass_fds=inherited,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
            # These two descriptors stay open after this block, until `_end_helper` closes them.
            socket_descriptor = parent_socket.detach()
            file_descriptor = os.dup(file.fileno())
        self._mailbox = Mailbox(socket_descriptor, file_descriptor)
        self._name = f"{name} (process {self._process.pid})"
        self._request_number = 0
        self._owes_an_answer = False
        self.close = weakref.finalize(self, _end_helper, self._process, socket_descriptor, file_descriptor, os.getpid())

    def can_answer(self) -> bool:
        """Whether the helper is alive and not stuck. If it is still busy, wait a moment for it to finish."""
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
            raise self._death_error() from None

    def _receive(self) -> bytes:
        """Wait for the reply to the latest request, and drop any replies to earlier requests."""
        try:
            while True:
                number, reply = self._mailbox.receive()
                if number == self._request_number:
                    return reply
        except (EOFError, ConnectionError):
            raise self._death_error() from None

    def _death_error(self) -> RuntimeError:
        return RuntimeError(
            f"{self._name.capitalize()} has died with status {self._process.wait()}. "
            "Make the env again, with processes=1 to see a crash of the simulator here."
        )


def _end_helper(process: subprocess.Popen[bytes], socket_descriptor: int, file_descriptor: int, owner_pid: int) -> None:
    """Close the socket, which tells the helper to exit. Kill the helper if it doesn't exit in time."""
    if os.getpid() != owner_pid:  # A forked child inherits this finaliser, and must not end its parent's helper.
        return
    with socket.socket(fileno=socket_descriptor) as parent_socket:
        try:
            parent_socket.shutdown(socket.SHUT_RDWR)
        except OSError as error:
            if error.errno != errno.ENOTCONN:  # macOS raises this if the helper has closed its end already.
                raise
    os.close(file_descriptor)
    try:
        process.wait(_SECONDS_TO_CLOSE)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def serve(socket_descriptor: int, file_descriptor: int, parent_pid: int) -> None:
    """The helper's side: answer requests until the parent closes the socket.

    The command `"start"` makes the block. `"trial"` runs one env briefly, so that the parent can check that a helper
    builds the same env as it does. Any other command names a method of the block.
    """
    from .block import Block
    from .trial import run_trial

    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()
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
            sys.stdout.flush()  # What an env has printed then appears before the parent goes on.
            mailbox.send(number, reply)
    if block is not None:
        block.close()


def _exit_with_parent(parent_pid: int) -> None:
    """End this process soon after its parent, even if an env is stuck and the socket is never read again."""
    while os.getppid() == parent_pid:
        time.sleep(_SECONDS_BETWEEN_PARENT_CHECKS)
    time.sleep(_SECONDS_TO_OUTLIVE_PARENT)  # An idle helper has seen the socket close, and is closing its envs.
    os._exit(1)


class Mailbox:
    """One end of a channel between two processes that take turns to send.

    Messages go through a memory map of an unlinked temporary file, so nothing is left behind. A header on the socket
    announces each message. Both arguments are file descriptors that the two processes share.
    """

    def __init__(self, socket: int, file: int) -> None:
        self._socket = socket
        self._file = file
        self._memory: mmap.mmap | bytearray = bytearray()  # An empty file can't be mapped, so start with no map.
        self._poll = select.poll()
        self._poll.register(socket, select.POLLIN)

    def send(self, number: int, message: bytes) -> None:
        if len(message) > len(self._memory):
            # Leave room to grow. Never shrink the file, which the other end may have enlarged and mapped.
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
        if length > len(self._memory):  # The sender has enlarged the file.
            self._memory = mmap.mmap(self._file, 0)
        return number, bytes(self._memory[:length])

    def has_message(self, seconds: float) -> bool:
        """Whether a message arrives within `seconds`. It is left for `receive`."""
        milliseconds = 1000 * seconds
        return bool(self._poll.poll(milliseconds))


def pickle_call(command: str, function: Any, arguments: Any) -> bytes:
    """Pickle a request with the function that the user gave to `map_simulators`, and its arguments for each env."""
    try:
        return cloudpickle.dumps((command, (function, arguments)))
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"map_simulators can't send its function or values to another process: {error}. "
            "Let the function use only its arguments and plain data."
        ) from error


def pack_reply(function: Any, *arguments: Any) -> bytes:
    """Call `function`, and pickle `(result, None)`, or `(exception, traceback text)` if it raises."""
    try:
        return pickle.dumps((function(*arguments), None), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        trace = traceback.format_exc()
        try:
            # Some exceptions can be pickled but not unpickled. Find that out here, and not in the receiver.
            error_copy = pickle.loads(pickle.dumps(error))
            return pickle.dumps((error_copy, trace))
        except Exception:
            return pickle.dumps((RuntimeError(f"{type(error).__name__}: {error}"), trace))


def unpack_reply(reply: bytes, sender: str) -> Any:
    """Return the result in a reply from `pack_reply`, or raise the exception in it."""
    result, trace = pickle.loads(reply)
    if trace is not None:
        result.add_note(f"It was raised in {sender}:\n{trace}")
        raise result
    return result
