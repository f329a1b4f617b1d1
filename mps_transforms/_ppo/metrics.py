"""The rows of `metrics.csv`, as text and as a curve.

People open the file in a spreadsheet and save it again. So a run reads the file in whatever layout it has, appends rows
in that layout, and leaves the lines that it didn't write as they are.
"""

from __future__ import annotations

import csv
import io
import re
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

COLUMNS = (
    *("frames", "mean_return", "episodes", "loss", "frames_per_second", "collect_seconds", "learn_seconds"),
    *("kl", "clip_fraction", "entropy", "value_loss", "eval_return"),
)

Rows = list[dict[str, Any]]

_HEADER = (",".join(COLUMNS) + "\n").encode()
_DELIMITERS = ",;\t|"
_BYTE_ORDER_MARK = "\ufeff"


class _Record(NamedTuple):
    """A row of a CSV file. Its `text` includes the line ending, and has several lines if a quoted cell does."""

    text: str
    cells: list[str]


class Table:
    """The content of a `metrics.csv` for a run whose checkpoint has `saved_frames` frames.

    Attributes:
        content: The bytes that the file should have. They lack the rows that were written after the checkpoint, since
            the run trains on those frames again.
        rows: The run's rows in the file, by their frames.

    Raises:
        ValueError: `content` isn't CSV, or has no header.
    """

    def __init__(self, content: bytes, saved_frames: int) -> None:
        content = content or _HEADER
        self._delimiter, records, header_index = _find_header(_decode(content))
        header, body = records[header_index], records[header_index + 1 :]
        self._names = _column_names(header)
        self._line_ending = header.text.removeprefix(header.text.rstrip("\r\n")) or "\n"
        self._decimal_mark = self._find_decimal_mark(body)

        self.rows: dict[int, dict[str, Any]] = {}
        kept = records[: header_index + 1]
        for record in body:
            frames = self._frames_of(record)
            if frames is None:  # An empty row, a note or a summary.
                kept.append(record)
            elif _least_before_rounding(frames) <= saved_frames and not self._is_cut_in_frames_cell(record):
                kept.append(record)
                self.rows.setdefault(int(frames), self._figures_of(record) | {"frames": int(frames)})
        self.content = _encode("".join(record.text for record in kept))

    def append(self, rows: Rows) -> bytes:
        """Add `rows` in the table's own layout, and return the bytes to append to the file."""
        text = io.StringIO()
        if rows and not self.content.endswith((b"\r", b"\n")):
            text.write(self._line_ending)
        writer = csv.writer(text, delimiter=self._delimiter, lineterminator=self._line_ending)
        for row in rows:
            cells = [""] * len(self._names)
            for name, value in row.items():
                if name in self._names and value is not None:
                    cells[self._names.index(name)] = str(value).replace(".", self._decimal_mark)
            writer.writerow(cells)
        addition = _encode(text.getvalue())
        self.content += addition
        return addition

    def _cell(self, record: _Record, name: str) -> str:
        """Return the cell in the first column of this name, or an empty string if the record is too short."""
        index = self._names.index(name)
        return record.cells[index].strip() if index < len(record.cells) else ""

    def _own_columns(self) -> list[str]:
        return [name for name in COLUMNS if name in self._names]

    def _find_decimal_mark(self, body: list[_Record]) -> str:
        """Return the mark that most figures use. A cell such as 1,272 doesn't count, as its mark may group digits."""
        votes = {".": 0, ",": 0}
        columns = self._own_columns()
        for record in body:
            for name in columns:
                cell = self._cell(record, name)
                last_mark = re.search(r"\d([.,])\d+([eE][+-]?\d+)?$", cell)
                may_be_thousands = re.fullmatch(r"-?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*", cell)  # Such as 1,000.
                if last_mark and not may_be_thousands:
                    votes[last_mark[1]] += 1
        if votes["."] == votes[","]:
            return "," if self._delimiter == ";" else "."
        return "." if votes["."] > votes[","] else ","

    def _number(self, record: _Record, name: str) -> str:
        """Return a cell as Python writes numbers: with a decimal point, and with no marks between groups of digits."""
        cell = re.sub(r"[\s'’]", "", self._cell(record, name)).replace("−", "-")
        group_mark = "," if self._decimal_mark == "." else "."
        # Groups have three digits, or in Indian notation two, as in 10,00,000.
        if re.fullmatch(rf"-?[1-9]\d{{0,2}}([{group_mark}]\d{{2,3}})*[{group_mark}]\d{{3}}([.,]\d+)?", cell):
            cell = cell.replace(group_mark, "")
        return cell.replace(",", ".")

    def _frames_of(self, record: _Record) -> Decimal | None:
        """Return the record's frames, or `None` if that cell isn't a whole number and so no run wrote the record."""
        number = self._number(record, "frames")
        if not re.fullmatch(r"\d+(\.\d+)?([eE]\+?\d{1,2})?", number):
            return None
        frames = Decimal(number)
        return frames if frames == int(frames) else None

    def _figures_of(self, record: _Record) -> dict[str, Any]:
        """Return the record's figures by column. A cell that is empty or has text gives `None`."""
        figures: dict[str, Any] = {}
        for name in self._own_columns():
            try:
                value = float(self._number(record, name))
            except ValueError:
                figures[name] = None
            else:
                figures[name] = int(value) if name == "episodes" and value.is_integer() else value
        return figures

    def _is_cut_in_frames_cell(self, record: _Record) -> bool:
        """Tell whether a kill cut the record off inside its `frames` cell, so that 640 may read as 6."""
        is_unfinished = not record.text.endswith(("\r", "\n")) and len(record.cells) < len(self._names)
        return is_unfinished and len(record.cells) == self._names.index("frames") + 1


def read(path: Path, frames: int) -> Rows:
    """Return the rows up to `frames`, in order. A file that is missing or can't be understood has no rows."""
    try:
        rows = Table(path.read_bytes(), frames).rows
    except (FileNotFoundError, ValueError):
        return []
    return [rows[key] for key in sorted(rows)]


def is_plain_copy(content: bytes, rows: Rows) -> bool:
    """Tell whether `content` has exactly these rows and their columns, so that nobody has edited it."""
    expected = []
    for row in rows:
        expected.append({name: "" if value is None else str(value) for name, value in row.items()})
    try:
        return list(csv.DictReader(io.StringIO(_decode(content), newline=""))) == expected
    except csv.Error:
        return False


def curve(title: str, rows: Rows) -> bytes:
    """A PNG of the returns."""
    from matplotlib.figure import Figure

    figure, image = Figure(figsize=(7, 4), layout="constrained"), io.BytesIO()
    axes = figure.add_subplot(xlabel="Frames", ylabel="Mean return")
    axes.set_title(f"PPO on {title}", parse_math=False)
    for name, label in (("mean_return", "training episodes"), ("eval_return", "evaluation")):
        if points := [(row["frames"], row[name]) for row in rows if row.get(name) is not None]:
            axes.plot(*zip(*points, strict=True), marker=".", label=label)
            axes.legend()
    axes.grid(alpha=0.3)
    figure.savefig(image, format="png", dpi=120)
    return image.getvalue()


def _decode(content: bytes) -> str:
    """Decode UTF-8. Other bytes, as in a note in a Windows code page, come back unchanged from `_encode`."""
    return content.decode("utf-8", "surrogateescape")


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _find_header(text: str) -> tuple[str, list[_Record], int]:
    """Return the delimiter, the records, and the index of the first record that names `frames` and another column."""
    for delimiter in _DELIMITERS:
        try:
            records = _split(text, delimiter)
        except csv.Error:
            continue
        for index, record in enumerate(records):
            known = set(_column_names(record)) & set(COLUMNS)
            if "frames" in known and len(known) > 1:
                return delimiter, records, index
    raise ValueError("isn't a CSV table with the column 'frames' and a column of figures")


def _split(text: str, delimiter: str) -> list[_Record]:
    """Split `text` into records. An unclosed quote raises `csv.Error`, since it would swallow every appended row."""
    lines = list(io.StringIO(text, newline=""))
    unmarked_lines = (line.removeprefix(_BYTE_ORDER_MARK) for line in lines)
    reader = csv.reader(unmarked_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    records = []
    start = 0
    for cells in reader:
        records.append(_Record("".join(lines[start : reader.line_num]), cells))
        start = reader.line_num
    return records


def _column_names(record: _Record) -> list[str]:
    """Return the cells as `COLUMNS` spells them, so that "Mean return" is `mean_return`."""
    return [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in record.cells]


def _least_before_rounding(frames: Decimal) -> Decimal:
    """Return the least number that rounds to `frames`. A spreadsheet may save 4096 as 4.1E+03, which gives 4050."""
    last_digit = Decimal(10) ** int(frames.as_tuple().exponent)
    return frames - last_digit / 2
