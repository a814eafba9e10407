"""The one table of an xlsx workbook."""

import datetime
import io
import itertools
from pathlib import Path
from typing import Any

import pyarrow as pa

from pydsse.errors import InputError, some_of
from pydsse.metering.channels import normalised
from pydsse.tables.formats.sheets import SAMPLE_ROWS, NameTest, Sheet, header_row, in_memory

_Rows = list[list[Any]]


def from_workbook(path: Path, is_heading: NameTest, decimal: str | None) -> Sheet:
    """Raises InputError for several tables, and for a formula whose value the file does not hold."""
    content = path.read_bytes()
    sheets = _sheets(content, computed=False)
    title = _table_title(path, sheets, is_heading)
    cells = sheets[title]
    formulas = [cell for row in cells for cell in row if cell.data_type == "f"]
    if formulas:
        cells = _sheets(content, computed=True)[title]
        results = (cells[formula.row - 1][formula.column - 1] for formula in formulas)
        if lacking := [cell.coordinate for cell in results if cell.value is None and cell.data_type != "str"]:
            raise InputError(
                f"{path}: the formulas in {some_of(lacking)} have no stored value; open and save it in a spreadsheet"
            )
    header = header_row(_first_rows(cells), is_heading)
    rows = [[_value(cell) for cell in row] for row in cells[header:]]
    columns = list(itertools.zip_longest(*rows))
    headings = [_text(column[0], ".") for column in columns]
    # A number among words becomes text, and must then not pass for one with grouped thousands.
    has_mixed = any({str, float} <= set(map(type, column[1:])) for column in columns)
    return in_memory(
        headings,
        [_column(column[1:], decimal or ".") for column in columns],
        first_row=header + 2,
        title=_first_rows(cells)[:header],
        decimal="." if has_mixed else None,
    )


def _sheets(content: bytes, computed: bool) -> dict[str, _Rows]:
    import openpyxl

    book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=computed)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # the size that a sheet states is often out of date
    return {sheet.title: [list(row) for row in sheet.iter_rows()] for sheet in book.worksheets}


def _table_title(path: Path, sheets: dict[str, _Rows], is_heading: NameTest) -> str:
    first_rows = {title: _first_rows(cells) for title, cells in sheets.items()}
    filled = [title for title, rows in first_rows.items() if any(map(any, rows))]

    def is_header(row: list[str]) -> bool:
        return sum(map(bool, row)) > 1 and any(is_heading(normalised(cell)) for cell in row)

    tables = [title for title in filled if any(map(is_header, first_rows[title]))] or filled
    if len(tables) != 1:
        raise InputError(
            f"{path} has {len(tables)} tables on its sheets ({', '.join(sheets)}); save each in its own file"
        )
    return tables[0]


def _first_rows(cells: _Rows) -> list[list[str]]:
    return [[_text(cell.value, ".").strip() for cell in row] for row in cells[:SAMPLE_ROWS]]


def _value(cell: Any) -> Any:
    if isinstance(cell.value, int | float) and "%" in cell.number_format:  # Excel keeps 1% as 0.01
        return f"{100 * cell.value:.12g}%"
    if isinstance(cell.value, datetime.datetime):  # a sum of fractions of a day is off by some milliseconds
        return (cell.value + datetime.timedelta(milliseconds=5)).isoformat(" ", "milliseconds")[:-1]
    return cell.value


def _text(value: Any, decimal: str) -> str:
    if value is None:
        return ""
    return str(value).replace(".", decimal) if isinstance(value, float) else str(value)


def _column(values: tuple[Any, ...], decimal: str) -> pa.ChunkedArray:
    kinds = set(map(type, values)) - {type(None)}
    if float in kinds and kinds <= {int, float}:
        return pa.chunked_array(
            [[value if value is None else float(value) for value in values]], pa.float64()
        )
    return pa.chunked_array([[_text(value, decimal) for value in values]], pa.string())
