"""Scores an archive's files, in each actor or in the driver. Shards and results are Arrow."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa

from faultline import filesystem
from faultline.config import Config
from faultline.datasets.path_pattern import PathFields
from faultline.errors import FaultlineError, ImageError, ModelError, StorageError
from faultline.filesystem import FileInfo
from faultline.hashing import compute_sha256
from faultline.images.decode import DecodedImage, read_image, to_jpeg
from faultline.inspection.inspector import Inspector
from faultline.inspection.overlay import render_overlay
from faultline.inspection.result import Inspection
from faultline.models.runtime import Runtime
from faultline.storage.results import Row, build_schema, get_overlay_path, make_row
from faultline.workflows.context import open_model
from faultline.workflows.scoring.archive import Archive, get_capture_time

_MAX_LOADED_MODELS = 16  # files arrive sorted by category
_KEY_COLUMNS = ("content", "category", "model_version")  # with the URI, a row's key
# Columns for the writer, which it does not store. Their names are not valid pattern fields.
EDITS_COLUMN, IS_RETRY_COLUMN = "writer:edits", "writer:is_retry"
# A stored row gets a new stamp, or is dropped if the stamp is null.
_EDIT = pa.struct([(name, pa.string()) for name in ("part", "id", "stamp")])


@dataclass(frozen=True)
class PinnedModel:
    """The version that scores a category for the whole run."""

    version: int
    directory: str


class PendingFile(NamedTuple):
    file: FileInfo
    fields: PathFields | ImageError
    scored_content_hash: str | None  # the content for which its latest row is still valid
    previous_rows: list[dict[str, Any]]  # oldest first
    is_retry: bool  # it is unchanged since its error row


class ScoredFile(NamedTuple):
    item: PendingFile
    row: Row | None  # None if only the file's stamp changed


class _LoadedFile(NamedTuple):
    item: PendingFile
    data: bytes
    content_hash: str | None
    image: DecodedImage | ImageError | None  # None if the content is already scored


def decode_pending_files(archive: Archive, shard: pa.Table) -> list[PendingFile]:
    items = []
    for row in shard.to_pylist():
        uri = row["raw_uri"].decode(errors="surrogateescape") if row["raw_uri"] else row["uri"]
        items.append(
            PendingFile(
                FileInfo(uri, row["size"], row["modified"], row["stamp"]),
                archive.parse_path(uri),
                row["scored_content_hash"],
                row["previous_rows"] or [],
                row["is_retry"],
            )
        )
    return items


def encode_scored_files(columns: list[str], run: str, scored: list[ScoredFile]) -> pa.Table:
    """A row for each file, with the result `columns`. Without a new result, `verdict` is null."""
    schema = pa.schema(build_schema(columns))
    for name, data_type in (
        ("day", pa.date32()),
        (EDITS_COLUMN, pa.list_(_EDIT)),
        (IS_RETRY_COLUMN, pa.bool_()),
    ):
        schema = schema.append(pa.field(name, data_type))
    rows = [
        (row or {})
        | {"run": run, EDITS_COLUMN: _list_edits(item, row), IS_RETRY_COLUMN: item.is_retry}
        for item, row in scored
    ]
    return pa.Table.from_pylist(rows, schema)


def count_inferences(scored: list[ScoredFile]) -> int:
    return sum(row is not None and row["verdict"] != "error" for _, row in scored)


def _list_edits(item: PendingFile, row: Row | None) -> list[tuple[str, str, str | None]]:
    if row is None:
        latest = item.previous_rows[-1]
        return [(latest["part"], latest["id"], item.file.version_token)]
    return [
        (previous["part"], previous["id"], None)
        for previous in item.previous_rows
        if previous["verdict"] == "error"
        or (row["verdict"] != "error" and all(previous[name] == row[name] for name in _KEY_COLUMNS))
    ]


class Scorer:
    def __init__(
        self, archive: Archive, pinned: Mapping[str, PinnedModel], config: Config, runtime: Runtime
    ) -> None:
        self._archive, self._pinned, self._config, self._runtime = archive, pinned, config, runtime
        self._get_inspector = lru_cache(_MAX_LOADED_MODELS)(self._open_inspector)

    def __call__(self, items: list[PendingFile]) -> list[ScoredFile]:
        scored: list[ScoredFile] = []
        for key, group in groupby(items, _get_category):
            inspector = key if isinstance(key, ImageError) else self._get_inspector(key)
            if isinstance(inspector, FaultlineError):
                scored += [self.make_error_result(item, str(inspector)) for item in group]
            else:
                scored += self._score_files(inspector, list(group))
        return scored

    def make_error_result(self, item: PendingFile, reason: str) -> ScoredFile:
        return ScoredFile(item, self._make_row(item, None, Inspection.from_error(reason)))

    def _open_inspector(self, category: str) -> Inspector | FaultlineError:
        if category not in self._pinned:
            return ModelError(f"the category {category!r} has no champion")
        try:
            inspector = open_model(self._pinned[category].directory, self._config, self._runtime)
            inspector.warm_up()
        except ModelError as error:
            return error
        return inspector

    def _score_files(self, inspector: Inspector, items: list[PendingFile]) -> list[ScoredFile]:
        def load_file(item: PendingFile) -> _LoadedFile:
            try:
                data = read_image(item.file.uri, item.file.size)
            except (ImageError, StorageError) as error:
                return _LoadedFile(item, b"", None, ImageError(str(error)))
            content_hash = compute_sha256(data)
            if len(data) != item.file.size:
                return _LoadedFile(
                    item, b"", content_hash, ImageError("the file is still being written")
                )
            if content_hash == item.scored_content_hash:
                return _LoadedFile(item, b"", content_hash, None)
            return _LoadedFile(item, data, content_hash, inspector.decode_image(data))

        scored: list[ScoredFile] = []
        for batch in inspector.card.encoding.iterate_batches(load_file, items, self._runtime):
            images = [loaded.image for loaded in batch if loaded.image is not None]
            inspections = iter(inspector.inspect_decoded(images))
            for item, data, content_hash, image in batch:
                if image is None:
                    scored.append(ScoredFile(item, None))
                    continue
                row = self._make_row(item, content_hash, inspection := next(inspections))
                if inspection.verdict in ("review", "reject"):
                    row["overlay"] = get_overlay_path(row)
                    filesystem.write_bytes(
                        f"{self._archive.results}/{row['overlay']}",
                        to_jpeg(render_overlay(inspector, data, inspection)),
                        durable=False,
                    )
                scored.append(ScoredFile(item, row))
        return scored

    def _make_row(self, item: PendingFile, content_hash: str | None, inspection: Inspection) -> Row:
        category, path_columns = self._archive.category, {}
        if isinstance(item.fields, PathFields):
            category, path_columns = item.fields.category, item.fields.columns
        model = self._pinned.get(category or "")
        version = model.version if model else None
        taken_at = get_capture_time(item.file, item.fields)
        return (
            make_row(item.file.uri, category, version, content_hash, inspection)
            | path_columns
            | {"stamp": item.file.version_token, "taken_at": taken_at, "day": taken_at.date()}
        )


def _get_category(item: PendingFile) -> str | ImageError:
    return item.fields if isinstance(item.fields, ImageError) else item.fields.category
