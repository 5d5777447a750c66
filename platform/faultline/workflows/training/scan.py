"""Reads the metadata of every image. It is cached, so a rerun reads only new and changed files."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, fields
from typing import Any

from faultline import filesystem
from faultline.datasets.samples import CategoryDataset
from faultline.filesystem import FileInfo
from faultline.hashing import hash_values
from faultline.images.metadata import ImageMetadata, read_metadata
from faultline.models.runtime import Runtime
from faultline.prefetch import prefetch_map
from faultline.storage.home import Home
from faultline.workflows.context import Context, show_progress

_MAX_IN_PROCESS_FILES = 5000  # fewer are read in less time than Ray Data takes to start
_REVISION = 1  # increase it when `read_metadata` gives other values for the same fields
_CACHE_SCHEMA = hash_values(_REVISION, [field.name for field in fields(ImageMetadata)])


class _MetadataReader:
    def __init__(self, runtime: Runtime) -> None:
        """`runtime` is unused; the Worker protocol requires it."""

    def __call__(self, items: list[FileInfo]) -> list[tuple[FileInfo, ImageMetadata]]:
        return list(zip(items, prefetch_map(read_metadata, items), strict=True))

    def make_error_result(self, item: FileInfo, reason: str) -> tuple[FileInfo, ImageMetadata]:
        return item, ImageMetadata(error=reason)


def scan_metadata(
    context: Context, datasets: Sequence[CategoryDataset]
) -> dict[str, ImageMetadata]:
    """Every sample's metadata, by URI."""
    metadata: dict[str, ImageMetadata] = {}
    for cached in prefetch_map(lambda dataset: _read_cache(context.home, dataset), datasets):
        metadata |= cached
    uncached = {
        s.file for dataset in datasets for s in dataset.samples if s.file.uri not in metadata
    }
    files = sorted(uncached)
    with show_progress("Reading", len(files)) as advance:
        for shard in context.map_shards(
            _MetadataReader,
            files,
            [file.uri for file in files[:1]],
            in_process=len(files) <= _MAX_IN_PROCESS_FILES,
        ):
            metadata |= {file.uri: image for file, image in shard}
            advance(len(shard))
    for dataset in datasets:
        if any(sample.file in uncached for sample in dataset.samples):
            _write_cache(context.home, dataset, metadata)
    return metadata


def _get_cache_uri(home: Home, dataset: CategoryDataset) -> str:
    return f"{home.get_category_directory('surveys', dataset.name)}/facts.json"


def _read_cache(home: Home, dataset: CategoryDataset) -> dict[str, ImageMetadata]:
    try:
        cache = filesystem.read_json(_get_cache_uri(home, dataset), {})
    except ValueError:
        return {}
    if cache.get("schema") != _CACHE_SCHEMA:
        return {}
    version_tokens = {sample.file.uri: sample.file.version_token for sample in dataset.samples}
    return {
        uri: ImageMetadata(*map(_restore_tuples, values))
        for uri, (version_token, *values) in cache["images"].items()
        if version_tokens.get(uri) == version_token
    }


def _restore_tuples(value: Any) -> Any:
    return tuple(map(_restore_tuples, value)) if isinstance(value, list) else value


def _write_cache(
    home: Home, dataset: CategoryDataset, metadata: Mapping[str, ImageMetadata]
) -> None:
    """Errors are not cached, since they may be transient."""
    images = {
        sample.file.uri: (sample.file.version_token, *astuple(image))
        for sample in dataset.samples
        if not (image := metadata[sample.file.uri]).error
    }
    filesystem.write_json(
        _get_cache_uri(home, dataset), {"schema": _CACHE_SCHEMA, "images": images}
    )
