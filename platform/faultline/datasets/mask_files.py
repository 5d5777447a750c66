"""Recognizes mask files, and pairs them with images by name."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from faultline.datasets.listing import get_name, get_stem
from faultline.datasets.samples import Split, is_image
from faultline.errors import ImageError
from faultline.filesystem import FileInfo
from faultline.images.decode import decode_unscaled, read_image
from faultline.images.masks import decode_mask, is_mask_image
from faultline.prefetch import prefetch_map

_MASK_WORD = r"(?:masks?|gt|labels?|seg|ground_?truth)"
# The second suffix is KolektorSDD2's "10301_GT (copy).png".
_MASK_AFFIX = re.compile(
    rf"[ ._-]{_MASK_WORD}(?:[_-]?\d+)?$|[ ._-]{_MASK_WORD}(?= \(\w+\)$)|^{_MASK_WORD}[_-]"
)


class ImageKey(NamedTuple):
    """What an image's path and its mask's path have in common."""

    split: Split | None
    subdirectories: tuple[str, ...]  # such as the defect type
    stem: str


def is_mask_file(uri: str) -> bool | None:
    """Decides from the file's pixels. None if it is unreadable."""
    try:
        return is_mask_image(read_image(uri))
    except ImageError:
        return None


def is_blank_mask(uri: str) -> bool:
    """An unreadable mask is not blank, so that its image is never learned as good."""
    try:
        return not decode_mask(read_image(uri), may_be_inverted=True).any()
    except ImageError:
        return False


def find_adjacent_masks(directories: Iterable[Sequence[FileInfo]]) -> dict[str, str | None]:
    """Maps each mask that lies among the images of a directory to its image's URI, if any."""

    def confirm_candidate(candidate: tuple[str, str | None]) -> bool:
        uri, image_uri = candidate
        is_mask = is_mask_file(uri)
        if is_mask is None:
            return image_uri is not None and get_stem(uri) != get_stem(image_uri)
        return is_mask and bool(image_uri or decode_unscaled(read_image(uri)).min() == 0)

    candidates = [pair for files in directories for pair in _iterate_candidates(files)]
    confirmations = prefetch_map(confirm_candidate, candidates)
    return dict(pair for pair, is_mask in zip(candidates, confirmations, strict=True) if is_mask)


def pair_masks(
    images: dict[str, ImageKey], masks: dict[str, ImageKey]
) -> dict[str, tuple[str, ...]]:
    """Maps image URIs to mask URIs. A mask that fits several `images` belongs to the first."""
    stem_counts: dict[str, int] = defaultdict(int)
    for key in images.values():
        stem_counts[key.stem] += 1
    by_name: dict[ImageKey, list[str]] = defaultdict(list)
    by_directory: dict[ImageKey, list[str]] = defaultdict(list)  # MVTec LOCO: 000/*.png
    for uri, (split, subdirectories, stem) in masks.items():
        image_stem = stem if stem in stem_counts else _get_image_stem(stem)
        by_name[ImageKey(split, subdirectories, image_stem)].append(uri)
        if subdirectories:
            by_directory[ImageKey(split, subdirectories[:-1], subdirectories[-1])].append(uri)

    pairs, unused = {}, set(masks)
    for uri, key in images.items():
        keys = [key, key._replace(split=None)]
        if stem_counts[key.stem] == 1:  # a flat mask directory needs unique image names
            keys += [candidate._replace(subdirectories=()) for candidate in keys]
        matches = (index.get(k, ()) for k in keys for index in (by_name, by_directory))
        if match := next((uris for uris in matches if uris and unused.issuperset(uris)), None):
            pairs[uri] = tuple(match)
            unused.difference_update(match)
    return pairs


def _get_image_stem(mask_stem: str) -> str:
    stem = _MASK_AFFIX.sub("", mask_stem, count=1)
    return get_stem(stem) if is_image(stem) else stem  # x.jpg.png


def _iterate_candidates(files: Sequence[FileInfo]) -> Iterator[tuple[str, str | None]]:
    """Yields each file whose name could be a mask's, with the image that the name refers to."""
    # Of x.jpg and x.png, only the second can be the mask.
    uris = sorted((file.uri for file in files), key=lambda uri: get_name(uri).endswith(".png"))
    uris_by_stem = {get_stem(uri): uri for uri in reversed(uris)}
    for uri in uris:
        stem = get_stem(uri)
        if (image_stem := _get_image_stem(stem)) != stem:
            yield uri, uris_by_stem.get(image_stem)
        elif uris_by_stem[stem] != uri:
            yield uri, uris_by_stem[stem]
