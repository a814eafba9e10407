"""Turns columns of cells into numbers, with one decimal mark for the whole table."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pydsse.tables.cells import Cells
from pydsse.tables.findings import MOST_LISTED, Findings
from pydsse.tables.formats.sheets import FLOAT, is_text

_GROUPING = " \xa0\u202f'\u2019"
_MINUS = "\u2212"
_EITHER = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"  # 2,401 is two and a bit, or over two thousand
_HUNDREDS = r"^[-+]?[1-9]\d\d$"
_STATES = {
    **dict.fromkeys(("true", "on", "closed"), np.inf),
    **dict.fromkeys(("false", "off", "open"), -np.inf),
}
# What historians and spreadsheets write for no value: Comm Fail, I/O Timeout, [-11059] No Good Data, #DIV/0!
_STATUS_WORDS = re.compile(r"^\D+$|^#|^(?![-+\d.,]).*[^\W\d]{4}")


def _pattern(mark: str, fraction: str = "?") -> str:
    groups = _GROUPING + ("." if mark == "," else ",")
    return rf"^[-+{_MINUS}]?(\d*|[1-9]\d{{0,2}}([{groups}]\d{{3}})+)([{mark}]\d*){fraction}([eE][-+]?\d+)?$"


def proven_mark(cells: pa.Array) -> str | None:
    """The decimal mark, if some cell is a number only with that one."""
    is_plain = pc.and_not(pc.match_substring_regex(cells, r"\d"), pc.match_substring_regex(cells, _EITHER))
    for mark, other in (",.", ".,"):
        proof = rf"{_pattern(mark, fraction='')}|^[-+]?[1-9]\d{{0,2}}([{other}]\d{{3}}){{2,}}$"
        if _has(cells.filter(is_plain), proof):
            return mark
    return None


class Numbers:
    """Reads the numbers of one table, batch by batch. What it cannot read goes to `findings`, and becomes NaN."""

    def __init__(
        self, decimal: str | None, delimiter: str, findings: Findings, allows_words: bool = True
    ) -> None:
        self.has_states = False
        self._decimal = decimal
        self._usual_mark = "," if delimiter == ";" else "."
        self._findings = findings
        self._allows_words = allows_words

    def columns(self, cells: Cells, names: Sequence[str]) -> np.ndarray:
        """(names, rows), with NaN for a blank cell or a status word. Until its meter is known, closed is +∞ and open −∞."""
        texts = {name: cells.text(name) for name in names if not _is_numeric(cells.columns[name].type)}
        mark = (self._decimal or self._mark(cells, texts)) if texts else "."
        table = np.empty((len(names), len(cells.rows)))
        is_plain = np.ones(len(names), bool)
        for k, name in enumerate(names):
            column = texts.get(name, cells.columns[name])
            values = None if name in texts and mark == "," else _cast(column)
            is_plain[k] = values is not None
            table[k] = self._converted(cells, name, column, mark) if values is None else values
        for k in np.flatnonzero(is_plain & np.isinf(table).any(axis=1)).tolist():
            rows = (f"row {row}" for row in cells.rows[np.isinf(table[k])][:MOST_LISTED])
            self._findings.refuse(f"{cells.label}: column {names[k]} holds an infinity", rows)
        return table

    def _mark(self, cells: Cells, texts: dict[str, pa.ChunkedArray]) -> str:
        chunks = [chunk for column in texts.values() for chunk in column.chunks]
        written = pc.unique(pa.chunked_array(chunks, pa.string()))
        self._decimal = proven_mark(written)
        either = written.filter(pc.match_substring_regex(written, _EITHER))
        if self._decimal or not len(either):
            return self._decimal or "."
        marks = [mark for mark in ",." if _has(either, f"[{mark}]")]
        # Beside 990, a column's 1.288 is no less likely to be over a thousand than to be small.
        for name, column in texts.items() if marks != [self._usual_mark] or _has(written, _HUNDREDS) else ():
            row = pc.index(pc.match_substring_regex(column, _EITHER), True).as_py()
            if row >= 0 and (column[row].as_py()[-4] != self._usual_mark or _has(column, _HUNDREDS)):
                self._findings.refuse(
                    f"{cells.label}: a point or a comma could mark decimals or thousands",
                    [f"{column[row].as_py()!r} in column {name}, row {cells.rows[row]}"],
                    "give --decimal , or --decimal .",
                )
        return marks[0]

    def _converted(self, cells: Cells, name: str, column: pa.ChunkedArray, mark: str) -> np.ndarray:
        # The patterns are slow, and readings repeat.
        whole = column.dictionary_encode().combine_chunks()
        texts = pc.utf8_normalize(whole.dictionary, "NFKC")
        is_number = pc.and_(
            pc.match_substring_regex(texts, _pattern(mark)), pc.match_substring_regex(texts, r"^[^eE]*\d")
        )
        plain = pc.if_else(is_number, texts, None)
        plain = pc.replace_substring_regex(plain, f"[{_GROUPING}+{'.' if mark == ',' else ','}]", "")
        plain = pc.replace_substring(pc.replace_substring(plain, ",", "."), _MINUS, "-")
        numbers = plain.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
        codes = whole.indices.fill_null(len(texts)).to_numpy()
        if len(others := np.flatnonzero(~np.isfinite(numbers))):
            counts = np.bincount(codes)
            is_wrong = np.zeros(len(texts) + 1, bool)
            for k, text in zip(others, texts.take(others).to_pylist(), strict=True):
                numbers[k] = _STATES.get(text.lower(), np.nan) if self._allows_words else np.nan
                if np.isinf(numbers[k]):
                    self.has_states = True
                elif self._allows_words and _STATUS_WORDS.search(text):
                    self._findings.count(
                        f"{cells.label}: cells that hold words are gaps", repr(text[:40]), counts[k]
                    )
                else:
                    is_wrong[k] = True
            for row in np.flatnonzero(is_wrong[codes])[:MOST_LISTED]:
                cell = column[row].as_py()
                how = f" with the decimal mark {mark!r}" if set(cell) <= set("0123456789+-.,") else ""
                place = f"{cell[:40]!r} in column {name}, row {cells.rows[row]}"
                self._findings.refuse(f"{cells.label} has cells that are not numbers{how}", [place])
        return np.append(numbers, np.nan).take(codes)


def _cast(column: pa.ChunkedArray) -> np.ndarray | None:
    """None unless every cell is a plain number."""
    try:
        return (column if column.type == FLOAT else column.cast(FLOAT, safe=False)).to_numpy()
    except pa.ArrowInvalid:
        return None


def _has(cells: pa.ChunkedArray | pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _is_numeric(kind: pa.DataType) -> bool:
    if kind == FLOAT:
        return True
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return not (is_text(kind) or pa.types.is_temporal(kind) or pa.types.is_nested(kind))
