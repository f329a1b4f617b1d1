"""`watch_transfers`: count copies between the CPU and the device, and waits, and find the lines that cause them.

An *upload* is a copy to the device, and a *download* is a copy to the CPU. A *wait* is a GPU synchronisation: Python
stops until the device has finished its queue. The counts are inferred from the operators that PyTorch runs, which
`observer.Observer`, a dispatch mode, reports. The call stack shows which line of source is responsible.
"""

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

_LINES_SHOWN = 10

# These operators wait, because the shape of their result depends on the data or, for `equal`, the result is a bool.
_WAITING_OPERATORS = {"nonzero", "masked_select", "repeat_interleave", "bincount", "equal"}
_WAITING_OPERATORS |= {"_unique", "_unique2", "unique_consecutive", "unique_dim"}
_INDEXING_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}

# Modules whose names start like this only pass a call on, so their lines are never reported.
_SKIPPED_MODULES = (
    __name__,
    observer.__name__,
    "mps_transforms._hook",
    "contextlib",
    "torch._",
    "torch.utils._device",
    "torch.mps",
    "torch.cuda",
    "torch.accelerator",
)


@dataclasses.dataclass(kw_only=True)
class _Counts:
    waits: int = 0
    uploads: int = 0
    downloads: int = 0
    bytes_up: int = 0
    bytes_down: int = 0

    def _add(self, other: "_Counts") -> None:
        self.waits += other.waits
        self.uploads += other.uploads
        self.downloads += other.downloads
        self.bytes_up += other.bytes_up
        self.bytes_down += other.bytes_down


@dataclasses.dataclass
class Line(_Counts):
    """The counts for one line of your source.

    Attributes:
        file: The path of the source file.
        number: The line number.
        via: The line in a library that your line called and that did the work. It is empty if your line did the work.
    """

    file: str
    number: int
    via: str


class Transfers(_Counts):
    """The counts of a `watch_transfers` block so far. Print it to see the lines that cause the most waits.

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
        """The counts for each line of source, sorted with the most waits first, and then the most copies."""
        return sorted(self._lines.values(), key=lambda line: (line.waits, line.uploads + line.downloads), reverse=True)

    def __repr__(self) -> str:
        rows = [
            f"waits: {self.waits:,}, uploads: {self.uploads:,} ({self.bytes_up:,} bytes), "
            f"downloads: {self.downloads:,} ({self.bytes_down:,} bytes)"
        ]
        lines = self.lines
        shown, hidden = lines[:_LINES_SHOWN], lines[_LINES_SHOWN:]
        if shown:
            rows.append(f"{'waits':>9} {'uploads':>9} {'downloads':>9}  line")
        for line in shown:
            counts = f"{line.waits:9,} {line.uploads:9,} {line.downloads:9,}"
            source = linecache.getline(line.file, line.number).strip()
            rows.append(f"{counts}  {Path(line.file).name}:{line.number}  {source}".rstrip())
            if line.via:
                rows.append(" " * len(counts) + f"    via {line.via}")
        if hidden:
            rows.append(f"{sum(line.waits for line in hidden):9,} in {len(hidden):,} more lines; see `.lines`")
        return "\n".join(rows)

    def _record(self, counts: _Counts, file: str, number: int, via: str) -> None:
        """Add `counts` to the totals, and to those of one line."""
        self._add(counts)
        line = self._lines.setdefault((file, number, via), Line(file, number, via))
        line._add(counts)


@contextlib.contextmanager
def watch_transfers() -> Iterator[Transfers]:
    """Count uploads, downloads and waits inside a `with` block, and attribute them to lines of source.

    A wait is a blocking copy, a read such as `.item()`, `bool()` or `print()`, an operator whose result has a
    data-dependent shape, indexing with a mask or with CPU indices, or a `synchronize()`.

    The block watches the thread that opened it, and that thread's backward passes. It doesn't see other threads,
    worker processes, or copies and waits inside one of PyTorch's kernels or inside compiled code. Blocks nest. Every
    operator is slower inside a block, so time your code outside it.

    Two counts differ from those of unwatched code. The gradients of `max()`, `prod` and `cumprod` usually wait, but
    inside the block PyTorch computes them by other formulas, which don't. And `x[mask] = 0` always counts as a wait,
    even where PyTorch avoids one.

    Example:
        with watch_transfers() as seen:
            loss = torch.ones(4).to("mps").sum().item()
        print(seen.uploads, seen.downloads, seen.waits)  # 1 1 2
    """
    counter = _Counter()
    with observer.observing(counter):
        yield counter.transfers


class _Counter(observer.Observer):
    """Works out what each operator copies and whether it waits, and records that in `transfers`."""

    def __init__(self) -> None:
        super().__init__()
        self.transfers = Transfers()
        # The file with the `with` statement counts as the user's code, even if it is part of an installed package.
        caller = next(self._frames())
        self._opening_file = caller.f_code.co_filename

    def on_synchronize(self) -> None:
        self._count(_Counts(waits=1))

    def on_operator(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if name == "_to_copy":  # From `to()` and `cpu()`.
            self._count_copy(result, source=args[0], non_blocking=kwargs.get("non_blocking", False))
        elif name == "copy_":  # Its arguments are those of `_count_copy`.
            self._count_copy(*args)
        elif name == "_foreach_copy_":
            destinations, sources, *optional_non_blocking = args
            for destination, source in zip(destinations, sources, strict=True):
                self._count_copy(destination, source, *optional_non_blocking)
        elif name == "_local_scalar_dense" and _is_on_device(args[0]):  # From `item()`, `float()` and `bool()`.
            self._count(_Counts(waits=1, downloads=1, bytes_down=args[0].itemsize))
        elif name in _WAITING_OPERATORS and _is_on_device(args[0]):
            self._count(_Counts(waits=1))
        elif name in _INDEXING_OPERATORS and _is_on_device(args[0]):
            indices = args[1]  # One for each dimension, with `None` for a dimension that is taken whole.
            for index in indices:
                if index is not None:
                    self._count_index(index)

    def _count_copy(self, destination: torch.Tensor, source: Any, non_blocking: bool = False) -> None:
        """Count a copy if it crosses between the CPU and the device. `source` may be a Python number."""
        source_is_on_cpu = not isinstance(source, torch.Tensor) or source.is_cpu
        is_upload = source_is_on_cpu and _is_on_device(destination)
        is_download = destination.is_cpu and _is_on_device(source)
        if not (is_upload or is_download) or destination.numel() == 0:
            return
        size = destination.numel() * destination.itemsize
        waits = 0 if non_blocking else 1
        if is_upload:
            self._count(_Counts(waits=waits, uploads=1, bytes_up=size))
        else:
            self._count(_Counts(waits=waits, downloads=1, bytes_down=size))

    def _count_index(self, index: torch.Tensor) -> None:
        """Count the cost of indexing a tensor on the device with `index`."""
        is_mask = index.dtype in (torch.bool, torch.uint8)
        if index.is_cpu and is_mask:
            # PyTorch turns the mask into a tensor of int64 positions for each of its dimensions, and uploads each.
            bytes_each = int(index.count_nonzero()) * torch.int64.itemsize
            self._count(_Counts(waits=index.ndim, uploads=index.ndim, bytes_up=index.ndim * bytes_each))
        elif index.is_cpu:
            self._count(_Counts(waits=1, uploads=1, bytes_up=index.nbytes))
        elif is_mask:  # The number of selected elements has to be read from the device.
            self._count(_Counts(waits=1))

    def _count(self, counts: _Counts) -> None:
        """Charge `counts` to the innermost line of the user's code, or else to the outermost frame."""
        library_frames = []
        for frame in self._frames():
            file = frame.f_code.co_filename
            if file == self._opening_file or is_program_file(_module_name(frame), file):
                break
            library_frames.append(frame)
        self.transfers._record(counts, file, frame.f_lineno, _describe_library_line(library_frames))

    def _frames(self) -> Iterator[FrameType]:
        """Yield the frames that led to this call, the innermost first, except those of `_SKIPPED_MODULES`."""
        stacks = [inspect.currentframe()]
        if threading.get_ident() != self.thread:
            # This is autograd's worker thread. The user's line is in the watched thread, blocked in `backward()`.
            stacks.append(observer.frame_of(self.thread))
        for frame in stacks:
            while frame is not None:
                if not _module_name(frame).startswith(_SKIPPED_MODULES):
                    yield frame
                frame = frame.f_back


def _describe_library_line(frames: list[FrameType]) -> str:
    """Choose the most telling of the library `frames`, which come innermost first, and give its module and line.

    A line of TorchRL shows why a copy is made, whereas the line of tensordict or PyTorch under it only shows how.
    """
    if not frames:
        return ""
    high_level = [frame for frame in frames if not _module_name(frame).startswith(("torch.", "tensordict."))]
    chosen = high_level[0] if high_level else frames[0]
    return f"{_module_name(chosen)}:{chosen.f_lineno} in {chosen.f_code.co_name}"


def _is_on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta)


def _module_name(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
