"""Features for the accuracy benchmarks: each image is encoded once, for all variants and seeds."""

from functools import cache, partial
from itertools import batched

from faultline.images.exposure import Exposure
from faultline.images.metadata import read_metadata
from faultline.inspection.training import TrainingImage
from faultline.storage.feature_cache import FeatureCache

read_cached_metadata = cache(read_metadata)


def load_cached_images(files, encoding, runtime, directory, disturb=None):
    """`disturb` gives the pixels to use for a URI, in place of the file's own."""
    store = FeatureCache(f"{directory}/{encoding.key}{disturb.__name__ if disturb else ''}")
    cache_entries = store.load_index()

    def read_pixels(file):
        return encoding.decode_image(disturb(file.uri) if disturb else file.uri).pixels

    for batch in batched(
        (e for e in files if read_cached_metadata(e).digest not in cache_entries), 8
    ):
        encoded = encoding.encode_frames([read_pixels(file) for file in batch], runtime)
        new_entries = store.write_shard(
            {read_cached_metadata(e).digest: f for e, f in zip(batch, encoded, strict=True)}
        )
        store.append_index(new_entries)
        cache_entries |= new_entries

    def load_image(file):
        metadata = read_cached_metadata(file)
        cache_entry, size = cache_entries[metadata.digest], (metadata.width, metadata.height)
        read = partial(store.read_features, cache_entry)
        return TrainingImage(
            file.uri,
            metadata.digest,
            size,
            Exposure(*cache_entry.exposure),
            read,
            partial(read_pixels, file),
        )

    return [load_image(file) for file in files]
