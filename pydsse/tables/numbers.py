"""Turns columns of cells into numbers, with one decimal mark for the whole table."""

import re
from collections.abc import Iterable, Sequence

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


def _proof(mark: str) -> str:
    """Apart from _EITHER, a cell of this form is a number only with that decimal mark."""
    other = "." if mark == "," else ","
    return rf"{_pattern(mark, fraction='')}|^[-+]?[1-9]\d{{0,2}}([{other}]\d{{3}}){{2,}}$"


def proven_mark(cells: Iterable[str]) -> str | None:
    proofs = {mark: re.compile(_proof(mark)) for mark in ",."}
    for cell in cells:
        for mark, proof in proofs.items():
            if proof.match(cell) and re.search(r"\d", cell) and not re.match(_EITHER, cell):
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

    def columns(self, cells: Cells, names: Sequence[str]) -> list[np.ndarray]:
        """With NaN for a blank cell or a status word. Until it is known whose they are, closed is +∞ and open −∞."""
        texts = {name: cells.text(name) for name in names if not _is_numeric(cells.columns[name].type)}
        mark = (self._decimal or self._mark(cells, texts)) if texts else "."
        found = []
        for name in names:
            column = texts.get(name, cells.columns[name])
            values = None if name in texts and mark == "," else _cast(column)
            if values is None:
                values = self._converted(cells, name, column, mark)
            elif np.isinf(values).any():
                rows = cells.rows[np.isinf(values)][:MOST_LISTED]
                self._findings.refuse(
                    f"{cells.label}: column {name} holds an infinity", (f"row {k}" for k in rows)
                )
            found.append(values)
        return found

    def _mark(self, cells: Cells, texts: dict[str, pa.ChunkedArray]) -> str:
        written = pc.unique(
            pa.chunked_array([chunk for column in texts.values() for chunk in column.chunks], pa.string())
        )
        is_either = pc.match_substring_regex(written, _EITHER)
        plain = written.filter(pc.and_not(pc.match_substring_regex(written, r"\d"), is_either))
        for mark in ",.":
            if pc.any(pc.match_substring_regex(plain, _proof(mark))).as_py():
                self._decimal = mark
                return mark
        marks = [mark for mark in ",." if pc.any(pc.match_substring(written.filter(is_either), mark)).as_py()]
        # Beside 990, a column's 1.288 is no less likely to be over a thousand than to be small.
        if marks and (marks != [self._usual_mark] or _has_hundreds(plain)):
            for name, column in texts.items():
                row = pc.index(pc.match_substring_regex(column, _EITHER), True).as_py()
                if row >= 0 and (column[row].as_py()[-4] != self._usual_mark or _has_hundreds(column)):
                    self._findings.refuse(
                        f"{cells.label}: a point or a comma could mark decimals or thousands",
                        [f"{column[row].as_py()!r} in column {name}, row {cells.rows[row]}"],
                        "give --decimal , or --decimal .",
                    )
        return marks[0] if marks else "."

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


def _has_hundreds(column: pa.ChunkedArray | pa.Array) -> bool:
    return bool(pc.any(pc.match_substring_regex(column, _HUNDREDS)).as_py())


def _is_numeric(kind: pa.DataType) -> bool:
    if kind == FLOAT:
        return True
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return not (is_text(kind) or pa.types.is_temporal(kind) or pa.types.is_nested(kind))
