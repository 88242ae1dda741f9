"""A CSV file as it was downloaded, or as a spreadsheet saved it again."""

import csv
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from typing import TextIO, TypeVar

from .._values.money import EXACT, LARGEST_AMOUNT

T = TypeVar("T")
Cells = Mapping[str, str]  # By column.
Readings = Mapping[str, T]  # What a cell means under each convention that it fits.

_MOST_TITLE_LINES = 20
_LONGEST_HEADER = 100_000

_PLAIN = r"(\d+(\.\d*)?|\.\d+)(e[-+]?\d{1,4})?"
_IN_THOUSANDS = r"[1-9]\d{0,2}([,'\s]\d{3})+(\.\d*)?"
_NUMBER = re.compile(f"[-+]?({_PLAIN}|{_IN_THOUSANDS})")
_SWAP_MARKS = str.maketrans(",.", ".,")
_CLOCK = re.compile(r"[ ,T]+\d\d?:\d\d(:\d\d)?( ?[AP]M)?$")
_EITHER_ORDER = ("%Y/%m/%d", "%d/%b/%Y", "%d/%b/%y", "%b/%d/%Y")
_DATE_FORMATS = {
    "day first": ("%d/%m/%y", "%d/%m/%Y", *_EITHER_ORDER),
    "month first": ("%m/%d/%y", "%m/%d/%Y", *_EITHER_ORDER),
}
_SPREADSHEET_DAY_ZERO = date(1899, 12, 30)


class Sheet:
    """Reads cells by their column's name. An error names the line that was last yielded.

    Args:
        telling: The header is the first line with one of these columns. If there is none,
            `columns` is empty.
    """

    def __init__(self, path: str, telling: Collection[str]) -> None:
        self.path = path
        self._line = 0
        self._conventions: dict[str, str | None] = {}  # By column.
        with self._open() as file:
            if not file.seekable():
                raise ValueError(f"{path} is a pipe, which cannot be read twice. Give a file.")
            self._header_line, self._separator, self.columns = _find_header(file, telling)

    def __iter__(self) -> Iterator[Cells]:
        for line, cells in self._rows():
            self._line = line
            yield cells

    def day(self, cells: Cells, column: str) -> date:
        """In UTC."""
        return self._read(cells, column, _days, "a date such as 2026-01-31")

    def count(self, cells: Cells, column: str) -> int:
        return self._read(cells, column, _counts, "a whole number such as 1234")

    def amount(self, cells: Cells, column: str) -> int:
        """In 1e-12."""
        amount = self._read(cells, column, _numbers, "a number such as 1234.50")
        return round(amount.scaleb(12, EXACT))

    def _open(self) -> TextIO:
        # The columns that we read are ASCII, so what cannot be decoded in the others is harmless.
        return open(self.path, encoding="utf-8-sig", errors="replace", newline="")

    def _rows(self) -> Iterator[tuple[int, Cells]]:
        with self._open() as file:
            lines = islice(file, self._header_line - 1, None)
            reader = csv.reader(
                lines, delimiter=self._separator, skipinitialspace=True, strict=True
            )
            try:
                header = next(reader)
                for row in reader:
                    line = self._header_line - 1 + reader.line_num
                    cells = list(map(str.strip, row))
                    if any(cells[len(header) :]):
                        raise csv.Error(f"line {line} has more cells than the header")
                    # Files that were joined repeat their header.
                    if any(cells) and row[1:] != header[1:]:
                        yield line, dict(zip(self.columns, cells, strict=False))
            except csv.Error as error:
                raise ValueError(
                    f"{self.path} is not valid CSV: {error}. Download it again."
                ) from None

    def _read(self, cells: Cells, column: str, read: Callable[[str], Readings[T]], kind: str) -> T:
        text = cells.get(column, "")
        readings = read(text)
        meanings = set(readings.values())
        if len(meanings) == 1:
            return meanings.pop()
        where = f"{self.path}, line {self._line}: {column} is {text!r:.40}"
        if not readings:
            raise ValueError(f"{where}, which is not {kind}. Mend the line, or remove it.")
        if column not in self._conventions:
            self._conventions[column] = self._convention_of(column, read)
        convention = self._conventions[column]
        if convention is None and self._separator == "," and re.fullmatch(r"\d+\.\d+", text):
            convention = "point"  # This is how the providers write numbers.
        if convention is None:
            either = " or ".join(map(str, readings.values()))
            raise ValueError(
                f"{where}, which is ambiguous: it can mean {either}. Use the file as it was "
                f"downloaded, or write each as {kind}."
            )
        return readings[convention]

    def _convention_of(self, column: str, read: Callable[[str], Readings[T]]) -> str | None:
        """The one convention that the column's clear cells follow, if there is one."""
        clear = (read(cells.get(column, "")) for _, cells in self._rows())
        conventions = {next(iter(readings)) for readings in clear if len(readings) == 1}
        return conventions.pop() if len(conventions) == 1 else None


def _find_header(file: TextIO, telling: Collection[str]) -> tuple[int, str, list[str]]:
    """Its line's number, its separator and its columns."""
    for number in range(1, _MOST_TITLE_LINES + 1):
        line = file.readline(_LONGEST_HEADER).lower()
        for separator in ",;\t":
            columns = ["_".join(re.findall(r"\w+", cell)) for cell in line.split(separator)]
            if any(column in telling for column in columns):
                return number, separator, columns
    return 1, ",", []


def _numbers(text: str) -> Readings[Decimal]:
    """By the decimal mark."""
    text = text.lower().replace("$", "").strip()
    readings = {}
    for mark, written in (("point", text), ("comma", text.translate(_SWAP_MARKS))):
        if _NUMBER.fullmatch(written):
            number = Decimal("".join(written.split()).replace(",", "").replace("'", ""))
            if number.copy_abs() <= LARGEST_AMOUNT:
                readings[mark] = number
    return readings


@lru_cache(maxsize=4096)
def _counts(text: str) -> Readings[int]:
    return {mark: int(n) for mark, n in _numbers(text).items() if n >= 0 and n == int(n)}


@lru_cache(maxsize=4096)
def _days(text: str) -> Readings[date]:
    """By the order of day and month."""
    if day := _unambiguous_day(text):
        return dict.fromkeys(_DATE_FORMATS, day)
    parts = re.sub(r"[-./, ]+", "/", _CLOCK.sub("", text))
    readings = {}
    for order, formats in _DATE_FORMATS.items():
        for form in formats:
            with suppress(ValueError):
                readings[order] = datetime.strptime(parts, form).date()
    if "." in text and "day first" in readings:
        readings.pop("month first", None)  # No country puts the month first and writes dots.
    return readings


def _unambiguous_day(text: str) -> date | None:
    """From seconds since the epoch, a spreadsheet's serial number or ISO 8601."""
    if re.fullmatch(r"\d{10}", text):
        return datetime.fromtimestamp(int(text), UTC).date()
    if re.fullmatch(r"\d{5}([.,]\d+)?", text):
        return _SPREADSHEET_DAY_ZERO + timedelta(int(text[:5]))
    try:
        moment = datetime.fromisoformat(text)
        return (moment.astimezone(UTC) if moment.tzinfo else moment).date()
    except (ValueError, OverflowError):
        return None
