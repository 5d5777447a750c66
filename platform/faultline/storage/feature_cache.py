"""The feature cache: safetensors shards, and an index from an image's content to its bytes."""

import json
import time
import uuid
import zlib
from collections.abc import Mapping
from dataclasses import astuple
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from faultline import filesystem
from faultline.hashing import hash_values
from faultline.models.encoder import EncodedImage
from faultline.models.runtime import Array

_MAX_INDEX_FILES = 16


class CacheEntry(NamedTuple):
    shard: str
    start: int
    end: int
    crc: int
    shape: list[int]
    exposure: tuple[float, float, float]


class FeatureCache:
    """The directory of one `EncoderSpec`. Shards are immutable; the latest index entry applies."""

    def __init__(self, directory: str) -> None:
        self.directory = directory

    def write_shard(self, encoded: Mapping[str, EncodedImage]) -> dict[str, CacheEntry]:
        """Stores features under their images' digests. Pass the result to `append_index`."""
        if not encoded:
            return {}
        data = safetensors.numpy.save(
            {
                digest: np.ascontiguousarray(image.features, np.float16)
                for digest, image in encoded.items()
            }
        )
        shard = f"{hash_values(sorted(encoded))}.safetensors"
        # No fsync: the CRC detects data that a power failure lost.
        filesystem.write_bytes(f"{self.directory}/shards/{shard}", data, durable=False)
        header_end = 8 + int.from_bytes(data[:8], "little")
        cache_entries = {}
        for digest, tensor in json.loads(data[8:header_end]).items():
            start, end = (header_end + offset for offset in tensor["data_offsets"])
            crc = zlib.crc32(memoryview(data)[start:end])
            cache_entries[digest] = CacheEntry(
                shard, start, end, crc, tensor["shape"], astuple(encoded[digest].exposure)
            )
        return cache_entries

    def read_features(self, cache_entry: CacheEntry) -> Array | None:
        """None if the shard is missing or corrupt."""
        uri = f"{self.directory}/shards/{cache_entry.shard}"
        shard_info = filesystem.stat_file(uri)
        data = (
            filesystem.read_bytes(uri, cache_entry.start, cache_entry.end)
            if shard_info and shard_info.size >= cache_entry.end
            else None
        )
        if data is None or zlib.crc32(data) != cache_entry.crc:
            return None
        return np.frombuffer(data, np.float16).reshape(cache_entry.shape)

    def append_index(self, cache_entries: Mapping[str, CacheEntry]) -> None:
        if cache_entries:
            name = f"{time.time_ns():020}-{uuid.uuid4().hex[:8]}.json"
            filesystem.write_bytes(
                f"{self.directory}/index/{name}", json.dumps(cache_entries).encode()
            )

    def load_index(self) -> dict[str, CacheEntry]:
        """The entries by digest. It also compacts the index, so call it under the train lock."""
        index_uris = sorted(
            file.uri
            for file in filesystem.walk_files(f"{self.directory}/index")
            if file.uri.endswith(".json")
        )
        shard_sizes = {
            file.uri.rpartition("/")[2]: file.size
            for file in filesystem.walk_files(f"{self.directory}/shards")
        }
        cache_entries: dict[str, CacheEntry] = {}
        for index_uri in index_uris:
            try:
                cache_entries |= {
                    digest: CacheEntry(*cache_entry)
                    for digest, cache_entry in filesystem.read_json(index_uri, {}).items()
                }
            except (ValueError, TypeError):
                filesystem.remove_file(index_uri)  # its images are encoded again
        cache_entries = {
            digest: cache_entry
            for digest, cache_entry in cache_entries.items()
            if shard_sizes.get(cache_entry.shard, 0) >= cache_entry.end
        }
        if len(index_uris) > _MAX_INDEX_FILES:
            self.append_index(cache_entries)
            for index_uri in index_uris:
                filesystem.remove_file(index_uri)
        return cache_entries
