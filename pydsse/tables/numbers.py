"""Turns columns of cells into numbers, with one decimal mark for the whole table."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pydsse.tables.cells import Cells
from pydsse.tables.findings import Findings
from pydsse.tables.formats import is_text

_GROUPING = " \xa0\u202f'\u2019"
_MINUS = "\u2212"
_EITHER = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"  # 2,401 is two and a bit, or over two thousand
_HUNDREDS = r"^[-+]?[1-9]\d\d$"
_STATES = {"true": "1", "false": "0", "closed": "1", "open": "0", "on": "1", "off": "0"}
# What historians and spreadsheets write for no value: Comm Fail, I/O Timeout, [-11059] No Good Data, #DIV/0!
_STATUS_WORDS = r"^\D+$|^#|^[^-+\d.,].*\pL{4}|^\pL{4}"
_MOST_LISTED = 1000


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
        self, decimal: str | None, delimiter: str, findings: Findings, words_are_gaps: bool = True
    ) -> None:
        self.decimal = decimal
        self._comma_is_likely = delimiter == ";"
        self._findings = findings
        self._words = _STATUS_WORDS if words_are_gaps else "^$"

    def columns(self, cells: Cells, names: Sequence[str]) -> list[np.ndarray]:
        """With NaN for a blank cell or a status word."""
        texts = {name: cells.text(name) for name in names if not _is_numeric(cells.columns[name].type)}
        mark = (self.decimal or self._mark(cells, texts)) if texts else "."
        found = []
        for name in names:
            if name in texts:
                values = self._converted(cells, name, texts[name], mark)
            else:
                values = cells.columns[name].cast(pa.float64(), safe=False).to_numpy()
            if np.isinf(values).any():
                rows = cells.rows[np.isinf(values)][:_MOST_LISTED]
                self._findings.refuse(
                    f"{cells.label}: column {name} holds an infinity", (f"row {k}" for k in rows)
                )
            found.append(values)
        return found

    def _mark(self, cells: Cells, texts: dict[str, pa.ChunkedArray]) -> str:
        doubtful: dict[str, str] = {}
        for name, column in texts.items():
            either = pc.match_substring_regex(column, _EITHER)
            for mark in ",.":
                proves = pc.and_not(pc.match_substring_regex(column, _proof(mark)), either)
                if pc.any(pc.and_(proves, pc.match_substring_regex(column, r"\d"))).as_py():
                    self.decimal = mark
                    return mark
            if (row := pc.index(either, True).as_py()) >= 0:
                cell = column[row].as_py()
                is_foreign = ("," in cell) != self._comma_is_likely
                # Beside 990, a column's 1.288 is no less likely to be over a thousand than to be small.
                is_mixed = pc.any(pc.match_substring_regex(column, _HUNDREDS)).as_py()
                place = f"{cell!r} in column {name}, row {cells.rows[row]}" if is_foreign or is_mixed else ""
                doubtful[cell[-4]] = doubtful.get(cell[-4]) or place
        for mark, place in doubtful.items():
            if place or len(doubtful) > 1:
                self._findings.refuse(
                    f"{cells.label}: the {'comma' if mark == ',' else 'point'} could mark decimals or thousands",
                    [place] if place else [],
                    "give --decimal , or --decimal .",
                )
        return next(iter(doubtful), ".")

    def _converted(self, cells: Cells, name: str, column: pa.ChunkedArray, mark: str) -> np.ndarray:
        if mark == ".":
            try:
                return column.cast(pa.float64()).to_numpy()
            except pa.ArrowInvalid:
                pass
        # The patterns are slow, and readings repeat.
        coded = column.dictionary_encode().combine_chunks()
        texts = coded.dictionary
        if re.match("status|value$", name):
            state = pc.index_in(pc.ascii_lower(texts), pa.array(list(_STATES)))
            texts = pc.coalesce(pa.array(list(_STATES.values())).take(state), texts)
        is_number = pc.and_(
            pc.match_substring_regex(texts, _pattern(mark)), pc.match_substring_regex(texts, r"^[^eE]*\d")
        )
        is_word = pc.and_not(pc.match_substring_regex(texts, self._words), is_number)
        for each in pc.value_counts(column.filter(is_word.take(coded.indices))).to_pylist():
            what = f"{cells.label}: cells that hold words are gaps"
            self._findings.count(what, repr(each["values"][:40]), each["counts"])
        wrong = pc.indices_nonzero(pc.invert(pc.or_(is_number, is_word)).take(coded.indices).fill_null(False))
        for row in wrong[:_MOST_LISTED].to_pylist():
            cell = column[row].as_py()
            how = f" with the decimal mark {mark!r}" if set(cell) <= set("0123456789+-.,") else ""
            self._findings.refuse(
                f"{cells.label} has cells that are not numbers{how}",
                [f"{cell[:40]!r} in column {name}, row {cells.rows[row]}"],
            )
        plain = pc.if_else(is_number, texts, None)
        plain = pc.replace_substring_regex(plain, f"[{_GROUPING}+{'.' if mark == ',' else ','}]", "")
        plain = pc.replace_substring(pc.replace_substring(plain, ",", "."), _MINUS, "-")
        return plain.cast(pa.float64()).take(coded.indices).to_numpy(zero_copy_only=False)


def _is_numeric(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return not (is_text(kind) or pa.types.is_temporal(kind) or pa.types.is_nested(kind))
