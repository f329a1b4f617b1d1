"""Count what crosses between the CPU and the device, and find the lines of source that make it cross."""

import contextlib
import dataclasses
import inspect
import linecache
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from .._own_code import is_program_file
from . import observer

_SHOWN = 10
# Python can't go on until it has read the result's shape, or a Python value.
_WAITING = {"nonzero", "masked_select", "repeat_interleave", "bincount", "equal"}
_WAITING |= {"_unique", "_unique2", "unique_consecutive", "unique_dim"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Frames that only pass a call on, and so explain nothing.
_PLUMBING: tuple[str, ...] = (__name__, observer.__name__, "contextlib", "torch._", "torch.utils._device")
_PLUMBING += ("mps_transforms._hook", "torch.mps", "torch.cuda", "torch.accelerator")


@dataclasses.dataclass(kw_only=True)
class _Counts:
    waits: int = 0
    uploads: int = 0
    downloads: int = 0
    bytes_up: int = 0
    bytes_down: int = 0


@dataclasses.dataclass
class Line(_Counts):
    """What one line of your source cost. `via` is the library line that did the work for it, or empty."""

    file: str
    number: int
    via: str


class Transfers(_Counts):
    """What a `watch_transfers` block has cost so far. Print it to see the lines that cost the most waits.

    Attributes:
        waits: Times that Python waited for the device.
        uploads: Copies from the CPU to the device.
        downloads: Copies from the device to the CPU, `.item()` included.
        bytes_up: Bytes that the uploads wrote.
        bytes_down: Bytes that the downloads wrote.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lines: dict[tuple[str, int, str], Line] = {}

    @property
    def lines(self) -> list[Line]:
        """The same counts for each `file`, `number` and `via`, the most waits first."""
        return sorted(self._lines.values(), key=lambda line: (-line.waits, -line.uploads - line.downloads))

    def __repr__(self) -> str:
        rows = [
            f"waits: {self.waits:,}, uploads: {self.uploads:,} ({self.bytes_up:,} bytes), "
            f"downloads: {self.downloads:,} ({self.bytes_down:,} bytes)"
        ]
        if lines := self.lines:
            rows.append(f"{'waits':>9} {'uploads':>9} {'downloads':>9}  line")
        for line in lines[:_SHOWN]:
            counts = f"{line.waits:9,} {line.uploads:9,} {line.downloads:9,}"
            source = linecache.getline(line.file, line.number).strip()
            rows.append(f"{counts}  {Path(line.file).name}:{line.number}  {source}".rstrip())
            if line.via:
                rows.append(f"{'':{len(counts)}}    via {line.via}")
        if rest := lines[_SHOWN:]:
            rows.append(f"{sum(line.waits for line in rest):9,} in the {len(rest):,} more that `.lines` holds")
        return "\n".join(rows)


@contextlib.contextmanager
def watch_transfers() -> Iterator[Transfers]:
    """Count uploads, downloads and waits inside a `with` block, and attribute them to lines of source.

    A wait is a blocking copy, a read such as `.item()`, `bool()` or `print()`, an operator whose result has a
    data-dependent shape, indexing with a mask or with CPU indices, or a `synchronize()`.

    The block watches the thread that opened it, and that thread's backward passes. It doesn't see other threads,
    worker processes, or copies and waits inside one of PyTorch's kernels or inside compiled code. While it is
    watched, PyTorch takes the gradient of `max()`, `prod` and `cumprod` without its usual wait. `x[mask] = 0`
    counts as a wait even where PyTorch avoids one. Blocks nest. Every operator is slower inside one, so time
    your code outside it.

    Example:
        >>> with watch_transfers() as seen:
        ...     loss = torch.ones(4).to("mps").sum().item()
        >>> seen.uploads, seen.downloads, seen.waits
        (1, 1, 2)
    """
    counter = _Counter()
    with observer.observing(counter):
        yield counter.seen


class _Counter(observer.Observer):
    def __init__(self) -> None:
        super().__init__()
        self.script = next(self.frames()).f_code.co_filename  # It is the user's, even when it is installed.
        self.seen = Transfers()

    def on_synchronize(self) -> None:
        self.count(waits=1)

    def on_operator(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if name == "_to_copy":
            self.copy(result, args[0], kwargs.get("non_blocking", False))
        elif name == "copy_":
            self.copy(*args)
        elif name == "_foreach_copy_":
            for destination, source in zip(args[0], args[1], strict=True):
                self.copy(destination, source, *args[2:])
        elif name == "_local_scalar_dense" and _on_device(args[0]):
            self.count(waits=1, downloads=1, bytes_down=args[0].itemsize)
        elif name in _WAITING and _on_device(args[0]):
            self.count(waits=1)
        elif name in _INDEXING and _on_device(args[0]):
            for index in args[1]:
                if index is not None:
                    self.index(index)

    def index(self, index: torch.Tensor) -> None:
        mask = index.dtype in (torch.bool, torch.uint8)
        if index.is_cpu:  # A mask goes up as one list of positions for each of its dimensions.
            lists, size = (index.ndim, int(index.count_nonzero()) * 8) if mask else (1, index.nbytes)
            self.count(waits=lists, uploads=lists, bytes_up=lists * size)
        elif mask:
            self.count(waits=1)

    def copy(self, destination: torch.Tensor, source: Any, non_blocking: bool = False) -> None:
        up = _on_device(destination) and (not isinstance(source, torch.Tensor) or source.is_cpu)
        down = destination.is_cpu and _on_device(source)
        if (up or down) and (size := destination.numel() * destination.itemsize):
            moved = {"uploads": 1, "bytes_up": size} if up else {"downloads": 1, "bytes_down": size}
            self.count(waits=int(not non_blocking), **moved)

    def count(self, **amounts: int) -> None:
        place = self.place()
        for counts in (self.seen, self.seen._lines.setdefault(place, Line(*place))):
            for name, amount in amounts.items():
                setattr(counts, name, getattr(counts, name) + amount)

    def place(self) -> tuple[str, int, str]:
        """The innermost line of the user's, and the library line beneath it that explains the most."""
        below = []
        for frame in self.frames():
            file = frame.f_code.co_filename
            if file == self.script or is_program_file(_module(frame), file):
                break
            below.append(frame)
        # TorchRL's reason for a copy says more than the line of tensordict or PyTorch that makes it.
        via = min(below, key=lambda frame: _module(frame).startswith(("torch.", "tensordict.")), default=None)
        return file, frame.f_lineno, f"{_module(via)}:{via.f_lineno} in {via.f_code.co_name}" if via else ""

    def frames(self) -> Iterator[FrameType]:
        # Autograd's thread works for a caller that is blocked in backward(), so its stack goes on there.
        caller = observer.frame_of(self.thread) if threading.get_ident() != self.thread else None
        for frame in (inspect.currentframe(), caller):
            while frame is not None:
                if not _module(frame).startswith(_PLUMBING):
                    yield frame
                frame = frame.f_back


def _on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta)


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
