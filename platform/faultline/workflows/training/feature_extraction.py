"""Fills the feature cache, and reads from it."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from faultline.errors import ImageError
from faultline.hashing import compute_sha256
from faultline.images.decode import DecodedImage, Pixels, read_image
from faultline.images.exposure import Exposure
from faultline.inspection.inspector import Inspector
from faultline.inspection.result import Inspection
from faultline.inspection.training import TrainingImage
from faultline.models.encoder import EncodedImage, EncoderSpec
from faultline.models.runtime import Array, Runtime
from faultline.storage.feature_cache import CacheEntry, FeatureCache
from faultline.storage.home import Home
from faultline.workflows.context import Context, show_progress
from faultline.workflows.training.selection import PlannedImage

_SHARD_BYTES = 128 * 2**20
_INDEX_INTERVAL_SECONDS = 5.0  # bounds the work that a killed run repeats
_MAX_IN_PROCESS_IMAGES = 500  # for fewer, Ray Data's start outweighs its parallelism


@dataclass(frozen=True)
class _EncodeRequest:
    encoding: EncoderSpec
    uri: str
    size: int
    digest: str

    @classmethod
    def from_image(cls, encoding: EncoderSpec, image: PlannedImage) -> "_EncodeRequest":
        return cls(encoding, image.uri, image.sample.file.size, image.digest)

    def decode_image(self) -> DecodedImage:
        data = read_image(self.uri, self.size)
        if compute_sha256(data) != self.digest:
            raise ImageError(f"{self.uri} changed while the run was reading it")
        return self.encoding.decode_image(data)


# The encoding's key, the image's digest, and its cache entry or an error message.
_EncodeResult = tuple[str, str, CacheEntry | str]


class _Encoder:
    """The worker in each actor: encodes images and writes their features to shards."""

    def __init__(self, home: Home, runtime: Runtime) -> None:
        self._home, self._runtime = home, runtime

    def __call__(self, items: list[_EncodeRequest]) -> list[_EncodeResult]:
        results: list[_EncodeResult] = []
        for encoding in dict.fromkeys(item.encoding for item in items):
            results += self._encode_items(
                encoding, [item for item in items if item.encoding == encoding]
            )
        return results

    def make_error_result(self, item: _EncodeRequest, reason: str) -> _EncodeResult:
        return item.encoding.key, item.digest, reason

    def _encode_items(
        self, encoding: EncoderSpec, items: list[_EncodeRequest]
    ) -> list[_EncodeResult]:
        cache, results = FeatureCache(self._home.get_feature_directory(encoding.key)), []

        def try_decode(item: _EncodeRequest) -> tuple[str, Pixels] | None:
            try:
                return item.digest, item.decode_image().pixels
            except ImageError as error:
                results.append(self.make_error_result(item, str(error)))
                return None

        shard: dict[str, EncodedImage] = {}
        cache_entries: dict[str, CacheEntry] = {}
        for batch in encoding.iterate_batches(try_decode, items, self._runtime):
            frames = dict(filter(None, batch))
            shard |= zip(
                frames, encoding.encode_frames(list(frames.values()), self._runtime), strict=True
            )
            if sum(encoded.features.nbytes for encoded in shard.values()) > _SHARD_BYTES:
                cache_entries, shard = cache_entries | cache.write_shard(shard), {}
        cache_entries |= cache.write_shard(shard)
        return results + [
            (encoding.key, digest, cache_entry) for digest, cache_entry in cache_entries.items()
        ]


@dataclass(frozen=True)
class FillResult:
    """`entries` and `errors` are keyed by the encoding's key, then by the image's digest."""

    entries: dict[str, dict[str, CacheEntry]]
    errors: dict[str, dict[str, str]]
    encoded_count: int


def fill_cache(
    context: Context, requests: Iterable[tuple[EncoderSpec, Iterable[PlannedImage]]]
) -> FillResult:
    """Encodes those of the requested images that are not cached."""
    caches: dict[str, FeatureCache] = {}
    entries: dict[str, dict[str, CacheEntry]] = {}
    missing: dict[tuple[str, str], _EncodeRequest] = {}
    for encoding, images in requests:
        if (key := encoding.key) not in caches:
            caches[key] = FeatureCache(context.home.get_feature_directory(key))
            entries[key] = caches[key].load_index()
        for image in images:
            if image.digest not in entries[key]:
                missing[key, image.digest] = _EncodeRequest.from_image(encoding, image)
    errors: dict[str, dict[str, str]] = {key: {} for key in caches}
    unindexed: dict[str, dict[str, CacheEntry]] = defaultdict(dict)

    def flush_index() -> None:
        while unindexed:
            key, new_entries = unindexed.popitem()
            caches[key].append_index(new_entries)
            entries[key] |= new_entries

    items, flushed_at = list(missing.values()), time.monotonic()
    with show_progress("Encoding", len(items)) as advance:
        for shard in context.map_shards(
            partial(_Encoder, context.home),
            items,
            [item.uri for item in items[:1]],
            in_process=len(items) <= _MAX_IN_PROCESS_IMAGES and not context.requires_cluster,
        ):
            for key, digest, result in shard:
                if isinstance(result, str):
                    errors[key][digest] = result
                else:
                    unindexed[key][digest] = result
            advance(len(shard))
            if time.monotonic() - flushed_at > _INDEX_INTERVAL_SECONDS:
                flush_index()
                flushed_at = time.monotonic()
    flush_index()
    return FillResult(entries, errors, len(items) - sum(map(len, errors.values())))


class FeatureReader:
    """Reads cached features. An image whose entry is missing or corrupt is encoded again."""

    def __init__(
        self,
        home: Home,
        encoding: EncoderSpec,
        entries: Mapping[str, CacheEntry],
        runtime: Runtime,
    ) -> None:
        self._cache = FeatureCache(home.get_feature_directory(encoding.key))
        self._encoding, self._entries, self._runtime = encoding, dict(entries), runtime

    def load_image(self, image: PlannedImage) -> TrainingImage:
        """Its features and pixels are read on demand."""
        if image.digest not in self._entries:
            self._encode_image(image)
        return TrainingImage(
            image.uri,
            image.digest,
            (image.metadata.width, image.metadata.height),
            Exposure(*self._entries[image.digest].exposure),
            partial(self._read_features, image),
            partial(self._read_pixels, image),
            image.sample.is_marked_good,
        )

    def inspect_image(self, inspector: Inspector, image: PlannedImage) -> Inspection:
        cached = self.load_image(image)
        return inspector.inspect_features(
            EncodedImage(cached.features(), cached.exposure), cached.size, cached.pixels
        )

    def _read_pixels(self, image: PlannedImage) -> Pixels:
        return _EncodeRequest.from_image(self._encoding, image).decode_image().pixels

    def _read_features(self, image: PlannedImage) -> Array:
        features = self._cache.read_features(self._entries[image.digest])
        return self._encode_image(image) if features is None else features

    def _encode_image(self, image: PlannedImage) -> Array:
        (encoded,) = self._encoding.encode_frames([self._read_pixels(image)], self._runtime)
        new_entries = self._cache.write_shard({image.digest: encoded})
        self._cache.append_index(new_entries)
        self._entries |= new_entries
        return encoded.features.astype("float16")
