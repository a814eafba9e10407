"""Writes tables as CSV or Parquet, a chunk at a time."""

import base64
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from pydsse.errors import InputError
from pydsse.outputs.tables import Rows
from pydsse.storage import staging

Append = Callable[[Rows], None]
_PARQUET = (".parquet", ".pq")
_CSV = (".csv", ".csv.gz")
_CSV_ROWS_AT_ONCE = 1 << 16


def as_text(name: str) -> str:
    """For a CSV cell: a spreadsheet must not run a user's name as a formula."""
    return "'" + name if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name


def check_outputs(outputs: Iterable[staging.PathLike], inputs: Iterable[object], force: bool) -> None:
    """Refuses, before any work, an output that is taken or is an input. `inputs` is read only if one exists."""
    outputs = list(outputs)
    read = list(inputs) if any(Path(out).resolve().exists() for out in outputs) else []
    written: set[Path] = set()
    for out in outputs:
        if not Path(out).is_dir():
            staging.check_not_input(out, read)
        if (path := Path(out).resolve()) in written:
            raise InputError(f"{out} is given for two outputs")
        written.add(path)
        staging.check_file_is_free(out, force)


def check_format(out: staging.PathLike) -> None:
    if not Path(out).name.lower().endswith((*_PARQUET, *_CSV)):
        raise InputError(f"the name {out} must end in .csv, .csv.gz or .parquet")


def appending(path: Path, name: staging.PathLike) -> AbstractContextManager[Append]:
    """Writes to `path` in the format that `name` ends in."""
    ending = Path(name).suffix.lower()
    return _parquet(path) if ending in _PARQUET else _csv(path, "gzip" if ending == ".gz" else None)


def write_whole(table: pd.DataFrame, path: Path, name: staging.PathLike) -> None:
    """Writes to `path` in the format that `name` ends in."""
    ending = Path(name).suffix.lower()
    if ending in _PARQUET:
        table.to_parquet(path, index=False)
        return
    texts = table.select_dtypes(["object", "string"]).map(as_text, na_action="ignore")
    stamps = table.select_dtypes(["datetime", "datetimetz"]).map(
        lambda time: time.isoformat(" "), na_action="ignore"
    )
    compression = "gzip" if ending == ".gz" else None
    table.assign(**texts, **stamps).to_csv(path, index=False, compression=compression, lineterminator="\n")


@contextmanager
def _parquet(path: Path) -> Iterator[Append]:
    writer = None

    def append(rows: Rows) -> None:
        nonlocal writer
        table = rows.arrow()
        if writer is None:
            # Measured doubles hardly compress. The schema is stored apart, so that names read back as plain text.
            options = {
                "use_dictionary": ["time", *rows.labels],
                "compression": {
                    name: "none" if name in rows.figures else "snappy" for name in table.column_names
                },
                "write_statistics": ["time"],
                "store_schema": False,
            }
            writer = stack.enter_context(pyarrow.parquet.ParquetWriter(path, table.schema, **options))
            plain = pa.schema([(f.name, pa.string()) if f.name in rows.labels else f for f in table.schema])
            writer.add_key_value_metadata({"ARROW:schema": base64.b64encode(plain.serialize())})
        writer.write_table(table)

    with ExitStack() as stack:
        yield append


@contextmanager
def _csv(path: Path, compression: str | None) -> Iterator[Append]:
    has_header = False

    def append(rows: Rows) -> None:
        nonlocal has_header
        labels = {column: ([*map(as_text, names)], index) for column, (names, index) in rows.labels.items()}
        stamps = pa.array([time.isoformat(" ") for time in rows.time.to_pydatetime()], pa.string())
        table = replace(rows, labels=labels).arrow().set_column(0, "time", stamps.take(rows.step))
        if not has_header:
            file.write(",".join(table.column_names).encode() + b"\n")
            has_header = True
        needs_quotes = any(re.search('[",\r\n]', "".join(names)) for names, _ in labels.values())
        options = pyarrow.csv.WriteOptions(
            include_header=False,
            batch_size=_CSV_ROWS_AT_ONCE,
            quoting_style="needed" if needs_quotes else "none",
        )
        pyarrow.csv.write_csv(table, file, options)

    with pa.output_stream(path, compression=compression) as file:
        yield append
