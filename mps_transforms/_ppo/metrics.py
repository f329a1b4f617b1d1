"""Read and extend the `metrics.csv` of a `ppo` run, and plot its learning curve.

The file has a row for each batch. `RunFolder` writes it to disk, with the bytes that `Table` gives.
People open the file in a spreadsheet and save it again, with their own delimiter, number format, columns and notes.
So a run reads the file in whatever layout it has, appends rows in that layout, and leaves other lines as they are.
"""

from __future__ import annotations

import csv
import io
import re
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

COLUMNS = (
    "frames",
    "mean_return",
    "episodes",
    "loss",
    "frames_per_second",
    "collect_seconds",
    "learn_seconds",
    "kl",
    "clip_fraction",
    "entropy",
    "value_loss",
    "eval_return",
)

Rows = list[dict[str, Any]]

_HEADER = (",".join(COLUMNS) + "\n").encode()
_DELIMITERS = ",;\t|"
_BYTE_ORDER_MARK = "\ufeff"
_LAST_MARK = re.compile(r"\d(?P<mark>[.,])\d+([eE][+-]?\d+)?$")  # The last point or comma, as in 0,5 or 1.5e-3.
_MAY_BE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")  # As in 1,272 or 1.000.000.
_UNSIGNED_NUMBER = re.compile(r"\d+(\.\d+)?([eE]\+?\d{1,2})?")  # As in 1000, 1000.0 or 1.0E+03.


class _Record(NamedTuple):
    """A row of a CSV file. Its `text` includes the line ending, and has several lines if a quoted cell does."""

    text: str
    cells: list[str]


class Table:
    """The parsed `content` of a `metrics.csv`, for a run whose checkpoint was saved after `saved_frames` frames.

    Attributes:
        content: The bytes that the file should have. They lack the rows that were written after the checkpoint, since
            the run trains on those frames again.
        rows: The rows that the run had written into `content` up to the checkpoint, keyed by their `frames` cell.

    Raises:
        ValueError: `content` isn't CSV, or has no header.
    """

    def __init__(self, content: bytes, saved_frames: int) -> None:
        content = content or _HEADER
        self._delimiter, records, header_index = _find_header(_decode(content))
        header = records[header_index]
        body = records[header_index + 1 :]
        self._names = _column_names(header)
        header_without_ending = header.text.rstrip("\r\n")
        self._line_ending = header.text.removeprefix(header_without_ending) or "\n"
        self._decimal_mark = self._find_decimal_mark(body)

        self.rows: dict[int, dict[str, Any]] = {}
        kept = records[: header_index + 1]
        for record in body:
            frames = self._frames_of(record)
            if frames is None:  # An empty row, a note or a summary.
                kept.append(record)
            elif _least_before_rounding(frames) <= saved_frames and not self._is_cut_in_frames_cell(record):
                kept.append(record)
                self.rows.setdefault(int(frames), self._metrics_of(record) | {"frames": int(frames)})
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

    def _known_columns(self) -> list[str]:
        """Return those of `COLUMNS` that the file still has."""
        return [name for name in COLUMNS if name in self._names]

    def _find_decimal_mark(self, body: list[_Record]) -> str:
        """Return the decimal mark that most cells use. A cell such as 1,272 is ambiguous, and doesn't count."""
        votes = {".": 0, ",": 0}
        columns = self._known_columns()
        for record in body:
            for name in columns:
                cell = self._cell(record, name)
                match = _LAST_MARK.search(cell)
                if match and not _MAY_BE_THOUSANDS.fullmatch(cell):
                    votes[match["mark"]] += 1
        if votes["."] == votes[","]:
            # Spreadsheets delimit with semicolons in the countries that write a decimal comma.
            return "," if self._delimiter == ";" else "."
        return "." if votes["."] > votes[","] else ","

    def _number(self, record: _Record, name: str) -> str:
        """Return a cell as Python writes numbers: with a decimal point, and with no marks between groups of digits."""
        cell = self._cell(record, name).replace("\N{MINUS SIGN}", "-")
        cell = re.sub(r"[\s'’]", "", cell)  # Spaces and apostrophes can only group digits, as in 1 000 or 1'000.
        group_mark = "," if self._decimal_mark == "." else "."
        # Groups have three digits, or in Indian notation two, as in 10,00,000.
        if re.fullmatch(rf"-?[1-9]\d{{0,2}}([{group_mark}]\d{{2,3}})*[{group_mark}]\d{{3}}([.,]\d+)?", cell):
            cell = cell.replace(group_mark, "")
        return cell.replace(",", ".")

    def _frames_of(self, record: _Record) -> Decimal | None:
        """Return the record's frames, or `None` if that cell isn't a whole number and so no run wrote the record."""
        number = self._number(record, "frames")
        if not _UNSIGNED_NUMBER.fullmatch(number):
            return None
        frames = Decimal(number)
        return frames if frames == int(frames) else None

    def _metrics_of(self, record: _Record) -> dict[str, Any]:
        """Return the record's numbers by column. A cell that is empty or has text gives `None`."""
        numbers: dict[str, Any] = {}
        for name in self._known_columns():
            try:
                value = float(self._number(record, name))
            except ValueError:
                numbers[name] = None
            else:
                numbers[name] = int(value) if name == "episodes" and value.is_integer() else value
        return numbers

    def _is_cut_in_frames_cell(self, record: _Record) -> bool:
        """Tell whether the process was killed while it wrote the `frames` cell, so that 640 may read as 6."""
        is_unfinished = not record.text.endswith(("\r", "\n")) and len(record.cells) < len(self._names)
        return is_unfinished and len(record.cells) == self._names.index("frames") + 1


def read(path: Path, frames: int) -> Rows:
    """Return the rows of the first `frames` frames, in order. A missing or unreadable file has no rows."""
    try:
        rows = Table(path.read_bytes(), frames).rows
    except (FileNotFoundError, ValueError):
        return []
    return [rows[key] for key in sorted(rows)]


def is_unedited(content: bytes, rows: Rows) -> bool:
    """Tell whether `content` is plain CSV with exactly these rows and columns, as a run wrote it."""
    expected = []
    for row in rows:
        expected.append({name: "" if value is None else str(value) for name, value in row.items()})
    try:
        return list(csv.DictReader(io.StringIO(_decode(content), newline=""))) == expected
    except csv.Error:
        return False


def plot_returns(env_id: str, rows: Rows) -> bytes:
    """Return a PNG image of the mean returns over the frames."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Frames", ylabel="Mean return")
    axes.set_title(f"PPO on {env_id}", parse_math=False)
    for column, label in (("mean_return", "training episodes"), ("eval_return", "evaluation")):
        filled_rows = [row for row in rows if row.get(column) is not None]
        if filled_rows:
            frames = [row["frames"] for row in filled_rows]
            returns = [row[column] for row in filled_rows]
            axes.plot(frames, returns, marker=".", label=label)
            axes.legend()
    axes.grid(alpha=0.3)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=120)
    return image.getvalue()


def _decode(content: bytes) -> str:
    """Decode UTF-8. Other bytes, as in a note in a Windows code page, come back unchanged from `_encode`."""
    return content.decode("utf-8", "surrogateescape")


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _find_header(text: str) -> tuple[str, list[_Record], int]:
    """Return the delimiter, all records, and the index of the header, which names `frames` and another of `COLUMNS`."""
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
    last_digit_unit = Decimal(10) ** int(frames.as_tuple().exponent)
    return frames - last_digit_unit / 2
