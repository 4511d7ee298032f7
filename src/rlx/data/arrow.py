"""Rows from Parquet and Arrow files, and from the data sets of Hugging Face's `datasets`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from rlx.data import text, values
from rlx.data.media import FILE_KEYS, holds_file
from rlx.data.raw_rows import NumberedRows, RawRows
from rlx.errors import UserError, first_line
from rlx.records import Row

_BATCH_ROWS = 32  # few, since each may be as large as the limit on a row


def read_arrow_file(path: Path, kind: str) -> RawRows:
    """Return the rows of a file whose `kind` is Parquet, Arrow or Arrow stream."""
    options = pyarrow.ipc.IpcReadOptions(use_threads=False)
    with _reading(path, kind):
        if kind == "Parquet":
            file = pyarrow.parquet.ParquetFile(path)
            _check_sizes(path, file.metadata)
            schema, batches = file.schema_arrow, file.iter_batches(_BATCH_ROWS, use_threads=False)
        elif kind == "Arrow":
            file = pyarrow.ipc.open_file(path, options=options)
            schema, batches = file.schema, map(file.get_batch, range(file.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(path, options=options)
            schema = batches.schema
    if len(set(schema.names)) < len(schema.names):
        raise UserError(f"{path} has two columns of one name, among {', '.join(schema.names)}. Rename one.")

    def stored() -> NumberedRows:
        with _reading(path, kind):
            yield from _numbered(f"{path}, row", batches)

    return RawRows(f"{path}, row", stored(), partial(_tidy, _types(schema), parses_json=True))


def read_dataset(label: str, dataset: Any) -> RawRows:
    """Return the rows of a `datasets.Dataset`."""
    features = dataset.features

    def stored() -> NumberedRows:
        for number, row in _numbered(label, dataset.with_format("arrow").iter(_BATCH_ROWS)):
            # An image is refused later. Decoding it would need a library, and give an object that JSON cannot hold.
            yield number, row if holds_file(row) else features.decode_example(row)

    return RawRows(label, stored(), partial(_tidy, _types(features.arrow_schema), parses_json=False))


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise UserError(f"{path} unpacks to more than fits in memory. Save it in smaller batches of rows.") from None
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"{path} is not a complete {kind} file: {first_line(error)}") from None


def _check_sizes(path: Path, metadata: Any) -> None:
    """Refuses a Parquet file whose metadata shows that it is too large, before anything is unpacked."""
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    text.check_expansion(path, sum(group.total_byte_size for group in groups))
    first = 1
    for group in groups:
        max_values = max((group.column(index).num_values for index in range(group.num_columns)), default=0)
        if max_values > text.MAX_ROW_CHARS * max(group.num_rows, 1):
            raise UserError(f"{path}, row {first} or one soon after: {text.too_large()}")
        first += group.num_rows


def _numbered(label: str, batches: Iterable[Any]) -> NumberedRows:
    number = 0
    limit = 8 * text.MAX_ROW_CHARS  # in bytes, of which a character or a small number takes at most eight
    for batch in batches:
        size = 1 if batch.nbytes > limit else _BATCH_ROWS
        for start in range(0, batch.num_rows, size):
            rows = batch.slice(start, size)
            if size == 1 and rows.nbytes > limit:
                raise UserError(f"{label} {number + 1}: {text.too_large()}")
            for row in rows.to_pylist():
                number += 1
                yield number, row


def _types(schema: Any) -> dict[str, Any]:
    return dict(zip(schema.names, schema.types, strict=True))


def _tidy(types: dict[str, Any], row: Row, *, parses_json: bool) -> Row:
    """Return the row as JSON. It keeps all its columns, and only the objects in them lose their nulls."""
    return values.as_json({name: _unpadded(value, types[name], parses_json) for name, value in row.items()})


def _unpadded(value: Any, kind: Any, parses_json: bool) -> Any:
    """Return the value without the nulls by which Arrow gives each object of a column the keys of all the others."""
    if isinstance(value, str):
        is_json = parses_json and getattr(kind, "extension_name", "") == "arrow.json"
        return values.parse_json(value) if is_json else value
    if isinstance(value, float) and pyarrow.types.is_float32(kind):
        return np.float32(value)  # so that 0.1 is not written as 0.10000000149
    if isinstance(value, dict) and pyarrow.types.is_struct(kind):
        if value.keys() == FILE_KEYS:  # it is known by having both
            return value
        present = {name: inner for name, inner in value.items() if inner is not None}
        return {name: _unpadded(inner, kind.field(name).type, parses_json) for name, inner in present.items()}
    if isinstance(value, list) and pyarrow.types.is_map(kind):
        return {name: _unpadded(inner, kind.item_type, parses_json) for name, inner in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_unpadded(inner, kind.value_type, parses_json) for inner in value]
    return value
