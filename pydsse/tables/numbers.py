"""Turns columns of cells into numbers, with one decimal mark for the whole table."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_GROUPING = " \xa0\u202f'\u2019"
_EITHER = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"  # 2,401 is two and a bit, or over two thousand
_WORDS = {"true": "1", "false": "0", "closed": "1", "open": "0", "on": "1", "off": "0"}


class NotANumberError(ValueError):
    pass


def to_floats(columns: dict[str, pa.ChunkedArray], decimal: str | None, comma_is_likely: bool) -> np.ndarray:
    """(rows, columns), stored column by column."""
    values = np.empty((len(columns), len(next(iter(columns.values()), ())))).T
    columns = {
        name: c.cast(c.type.value_type) if pa.types.is_dictionary(c.type) else c
        for name, c in columns.items()
    }
    is_text = {
        name: pa.types.is_string(c.type) or pa.types.is_large_string(c.type) for name, c in columns.items()
    }
    stubborn = {}
    for k, (name, column) in enumerate(columns.items()):
        try:
            values[:, k] = column.cast(pa.float64(), safe=False).to_numpy()
        except pa.ArrowException:
            stubborn[name] = column.cast(pa.string())
    if stubborn or decimal == ",":
        text = {
            name: column.cast(pa.string())
            for name, column in columns.items()
            if is_text[name] or name in stubborn
        }
        decimal = decimal or _decimal_mark(text, comma_is_likely)
        for k, name in enumerate(columns):
            if name in stubborn or (name in text and decimal == ","):
                values[:, k] = _converted(name, text[name], decimal)
    if np.isinf(values).any():
        raise NotANumberError(
            f"column {list(columns)[int(np.isinf(values).any(axis=0).argmax())]} holds an infinity"
        )
    return values


def _first(column: pa.ChunkedArray, mask: pa.ChunkedArray) -> str | None:
    return column[row].as_py() if (row := pc.index(mask, True).as_py()) >= 0 else None


def _decimal_mark(columns: dict[str, pa.ChunkedArray], comma_is_likely: bool) -> str:
    doubtful = None
    for name, column in columns.items():
        either = pc.match_substring_regex(column, _EITHER)
        for mark in ",.":
            if _first(
                column, pc.and_not(pc.match_substring_regex(column, _pattern(mark, fraction="")), either)
            ):
                return mark
        if cell := _first(column, pc.and_(either, pc.match_substring(column, ","))):
            doubtful = name, cell
    if doubtful and not comma_is_likely:
        raise NotANumberError(
            f"the comma of {doubtful[1]!r} in column {doubtful[0]} could mark decimals or thousands; "
            "give --decimal , or --decimal ."
        )
    return "," if doubtful else "."


def _pattern(mark: str, fraction: str = "?") -> str:
    groups = _GROUPING + ("." if mark == "," else ",")
    return rf"^[-+\x{{2212}}]?(\d*|[1-9]\d{{0,2}}([{groups}]\d{{3}})+)([{mark}]\d*){fraction}([eE][-+]?\d+)?$"


def _converted(name: str, column: pa.ChunkedArray, decimal: str) -> np.ndarray:
    if name.startswith("status:"):
        word = pc.index_in(pc.ascii_lower(column), pa.array(list(_WORDS)))
        column = pc.coalesce(pa.array(list(_WORDS.values())).take(word), column)
    valid = pc.and_(
        pc.match_substring_regex(column, _pattern(decimal)), pc.match_substring_regex(column, r"^[^eE]*\d")
    )
    if cell := _first(column, pc.invert(valid)):
        mark = f" with the table's decimal mark {decimal!r}" if set(cell) <= set("0123456789+-.,") else ""
        raise NotANumberError(f"{cell[:40]!r} in column {name} is not a number{mark}")
    plain = pc.replace_substring_regex(column, f"[{_GROUPING}+{'.' if decimal == ',' else ','}]", "")
    plain = pc.replace_substring(pc.replace_substring(plain, ",", "."), "\u2212", "-")
    return plain.cast(pa.float64()).to_numpy()
