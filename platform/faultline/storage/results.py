"""The results dataset: its columns, its layout, and how rows are appended.

Writing needs only arro3, so that it works in the edge install, which has no pyarrow.
"""

import io
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, date, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from arro3.core import DataType, Field, Schema
from arro3.io import read_parquet

from faultline import filesystem
from faultline.errors import FaultlineError
from faultline.hashing import hash_values
from faultline.storage.parquet import encode_parquet

if TYPE_CHECKING:
    import pyarrow as pa

    from faultline.inspection.result import Inspection

FORMAT = 1  # a new nullable column needs no new format: a file that lacks it reads as null
_REGION = DataType.struct(
    [
        *(Field(name, DataType.int32()) for name in ("x", "y", "width", "height", "area")),
        Field("score", DataType.float64()),
        Field("defect_type", DataType.string()),
    ]
)
_COLUMN_TYPES = {
    **dict.fromkeys(("uri", "category"), DataType.string()),
    "model_version": DataType.int64(),
    "score": DataType.float64(),
    **dict.fromkeys(("verdict", "error"), DataType.string()),
    "regions": DataType.list(Field("item", _REGION)),
    **dict.fromkeys(("scored_at", "taken_at"), DataType.timestamp("us", tz="UTC")),
    **dict.fromkeys(("id", "run", "content", "stamp", "line", "camera"), DataType.string()),
    **dict.fromkeys(("warning", "overlay"), DataType.string()),
    **dict.fromkeys(("brightness", "contrast", "sharpness", "novelty"), DataType.float32()),
    **dict.fromkeys(("defect_type", "serial"), DataType.string()),
}


def build_schema(columns: Iterable[str] = ()) -> Schema:
    """The standard columns, then a string column for each other name in `columns` but `day`."""
    custom = dict.fromkeys(sorted(set(columns) - {*_COLUMN_TYPES, "day"}), DataType.string())
    fields = [Field(name, data_type) for name, data_type in (_COLUMN_TYPES | custom).items()]
    return Schema(fields, metadata={"faultline.format": str(FORMAT)})


SCHEMA = build_schema()  # `pyarrow.schema(SCHEMA)` converts it

# An empty file that declares the columns. It sorts before the parts of its partition.
_SCHEMA_FILENAME = "columns.parquet"

Row = dict[str, Any]  # the columns above, `day`, and any that a path pattern adds


def make_row(
    uri: str,
    category: str | None,
    version: int | None,
    content: str | None,
    inspection: "Inspection",
) -> Row:
    now = datetime.now(UTC)
    return {
        **inspection.to_dict(),
        **(asdict(inspection.exposure) if inspection.exposure else {}),
        "novelty": inspection.novelty,
        "id": hash_values(uri, content, category, version),
        "uri": escape_non_utf8(uri),
        "category": category and escape_non_utf8(category),
        "model_version": version,
        "content": content,
        "error": inspection.error and escape_non_utf8(inspection.error),
        "scored_at": now,
        "taken_at": now,
        "day": now.date(),
    }


def escape_non_utf8(name: str) -> str:
    """Parquet holds only UTF-8, and a filename may contain any bytes."""
    return (
        name
        if name.isascii()
        else name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    )


def get_overlay_path(row: Row) -> str:
    return f"_overlays/{row['day']}/{filesystem.escape_name(row['id'])}.jpg"


def get_image_path(row: Row) -> str:
    """The path of an online inspection's uploaded image, relative to the results directory."""
    return f"_images/{row['day']}/{filesystem.escape_name(row['id'])}"


def get_card_directory(root: str, category: str, version: int) -> str:
    """Results keep each model's model.json, so that they can be read without the registry."""
    return f"{root}/_models/{filesystem.escape_name(category)}/{version}"


def get_lock_uri(root: str) -> str:
    """The lock that a process holds while it adds or replaces an archive's rows."""
    return f"{root}/_lock"


def get_shadow_directory(root: str, version: int) -> str:
    """A separate results dataset for shadow runs of `version`. Readers of `root` ignore it."""
    return f"{root}/_shadow/{version}"


def list_shadow_directories(root: str) -> list[str]:
    return [c for c in filesystem.list_directory(f"{root}/_shadow") if isinstance(c, str)]


def copy_model_card(root: str, category: str, version: int, model_directory: str) -> None:
    filesystem.write_bytes(
        f"{get_card_directory(root, category, version)}/model.json",
        filesystem.read_bytes(f"{model_directory}/model.json"),
    )


def list_partitions(
    root: str, on_invalid: Callable[[str], None] = lambda _: None
) -> dict[date, str]:
    """Each day's directory, oldest first. `on_invalid` gets any other directory named `day=…`."""
    partitions = {}
    for child in filesystem.list_directory(root):
        if isinstance(child, str) and (name := child.rpartition("/")[2]).startswith("day="):
            try:
                partitions[parse_partition_day(f"{child}/")] = child
            except ValueError:
                on_invalid(f"{root}/{name}")
    return dict(sorted(partitions.items()))


def find_newest_day(root: str) -> date | None:
    return max(list_partitions(root), default=None)


def list_partition_parts(directory: str) -> list[filesystem.FileInfo]:
    return [
        file for file in _list_parquet_files(directory) if not file.uri.endswith(_SCHEMA_FILENAME)
    ]


def list_parts(root: str) -> Iterator[filesystem.FileInfo]:
    for directory in list_partitions(root).values():
        yield from list_partition_parts(directory)


def parse_partition_day(part: str) -> date:
    return date.fromisoformat(part.split("/")[-2].removeprefix("day="))


def make_part_uri(root: str, day: date, is_error: bool, name: str | None = None) -> str:
    """Error rows get their own files, since retries rewrite them."""
    return f"{root}/day={day}/{'errors' if is_error else 'part'}-{name or uuid.uuid4().hex}.parquet"


def append_rows(root: str, rows: Iterable[Row], name: str | None = None) -> None:
    """Writes the rows by `day`. A second call with the same `name` replaces the first's files."""
    groups: dict[tuple[date, bool], list[Row]] = defaultdict(list)
    for row in rows:
        groups[row["day"], row["verdict"] == "error"].append(row)
    for (day, is_error), group in groups.items():
        schema = build_schema(column for row in group for column in row)
        part = make_part_uri(root, day, is_error, name)
        filesystem.write_bytes(part, encode_parquet(group, schema))
        _declare_columns_once(root, tuple(schema.names))


def read_declared_columns(root: str) -> tuple[str | None, list[str]]:
    """The dataset's first file and its columns, which `pyarrow.dataset` applies to all files."""
    for directory in list_partitions(root).values():
        for file in _list_parquet_files(directory):
            # arro3 raises a bare Exception for a damaged file, which readers report.
            with suppress(Exception):
                reader = read_parquet(io.BytesIO(filesystem.read_bytes(file.uri)))
                return file.uri, reader.schema.names
    return None, []


def declare_columns(root: str, columns: Iterable[str]) -> None:
    """Makes `columns` visible to readers that take the schema from the dataset's first file."""
    first_file, declared = read_declared_columns(root)
    schema = build_schema([*declared, *columns])
    if first_file and set(schema.names) != set(declared):
        directory = first_file.rpartition("/")[0]
        filesystem.write_bytes(f"{directory}/{_SCHEMA_FILENAME}", encode_parquet([], schema))


_declare_columns_once = lru_cache(maxsize=64)(declare_columns)


def read_part(part: str, columns: Sequence[str] | None = None) -> "pa.Table":
    """The file's rows, with those of `columns` that it has."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    data = filesystem.read_bytes(part)
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        version = int((file.schema_arrow.metadata or {}).get(b"faultline.format", 0))
        if version > FORMAT:
            raise FaultlineError(
                f"{part} has format {version}, from a newer Faultline. This one reads formats up "
                f"to {FORMAT}: upgrade it."
            )
        return file.read(columns, use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise FaultlineError(
            f"{part} is damaged. Delete it, and score again to replace its rows."
        ) from error


def _list_parquet_files(directory: str) -> list[filesystem.FileInfo]:
    """As `pyarrow.dataset` selects and orders them."""
    return sorted(
        child
        for child in filesystem.list_directory(directory)
        if isinstance(child, filesystem.FileInfo)
        and child.uri.endswith(".parquet")
        and not child.uri.rpartition("/")[2].startswith((".", "_"))
    )
