"""Encodes rows as Parquet with arro3, since the edge install has no room for pyarrow (165 MB)."""

import io
import json
from collections.abc import Iterable, Mapping
from typing import Any

from arro3.core import Schema
from arro3.io import read_json, read_parquet, write_parquet


def encode_parquet(rows: Iterable[Mapping[str, Any]], schema: Schema) -> bytes:
    """Returns a zstd Parquet file. Keys that are not in `schema` are ignored; absent keys are null.

    `pyarrow.schema(schema)` converts the same schema for readers.
    """
    lines = "\n".join(json.dumps(row, default=str, allow_nan=False) for row in rows)
    file = io.BytesIO()
    write_parquet(
        read_json(io.BytesIO(lines.encode()), schema),
        file,
        compression="zstd(3)",
        key_value_metadata=schema.metadata_str,
    )
    return file.getvalue()


def decode_parquet_column(data: bytes, name: str) -> list[Any]:
    return list(read_parquet(io.BytesIO(data)).read_all().column(name).to_pylist())
