"""Good images that are kept out of training, so that the gate can compare any two versions.

The directory holds a copy of each under its digest, and an empty `<digest>.suspect` beside each
that looks defective.
"""

from collections.abc import Collection, Mapping, Set

from faultline import filesystem
from faultline.storage.home import Home

_MIN_IMAGE_COUNT = 20  # a smaller set needs every image for training
_MAX_HOLDOUT_SIZE = 50
_SUSPECT_SUFFIX = ".suspect"


def list_holdout(home: Home, category: str, *, with_suspects: bool = False) -> dict[str, str]:
    """The URI of each held-out image's copy, by digest."""
    files = _list_files(home, category)
    return {
        name: uri
        for name, uri in files.items()
        if "." not in name and (with_suspects or name + _SUSPECT_SUFFIX not in files)
    }


def compute_holdout_size(image_count: int, fraction: float) -> int:
    if image_count < _MIN_IMAGE_COUNT:
        return 0
    return min(_MAX_HOLDOUT_SIZE, int(fraction * image_count))


def select_holdout(
    good_digests: Collection[str],
    current_digests: Set[str],
    trained_digests: Set[str],
    fraction: float,
) -> set[str]:
    """The digests to hold out: the current ones that are still good, extended to `fraction`.

    Digests give a repeatable random order. Images in `trained_digests` come last, since they are
    no evidence about the model that trained on them.
    """
    target_size = compute_holdout_size(len(good_digests), fraction)
    ranked = sorted(good_digests, key=lambda d: (d not in current_digests, d in trained_digests, d))
    # A holdout slightly above its target is kept, since shrinking it would change the model.
    current_size = len(current_digests & set(good_digests))
    max_size = min(2 * target_size, len(ranked) // 2)
    return set(ranked[: current_size if target_size <= current_size <= max_size else target_size])


def save_holdout(
    home: Home, category: str, source_uris: Mapping[str, str], suspect_digests: Set[str]
) -> None:
    """Replaces the holdout with the images at `source_uris`, which is keyed by digest."""
    directory, files = home.get_category_directory("holdout", category), _list_files(home, category)
    markers = {digest + _SUSPECT_SUFFIX for digest in suspect_digests}
    for marker in markers - files.keys():
        filesystem.write_bytes(f"{directory}/{marker}", b"")
    for digest in source_uris.keys() - files.keys():
        filesystem.write_bytes(f"{directory}/{digest}", filesystem.read_bytes(source_uris[digest]))
    for name in sorted(files.keys() - source_uris.keys() - markers):
        filesystem.remove_file(files[name])


def _list_files(home: Home, category: str) -> dict[str, str]:
    files = filesystem.walk_files(home.get_category_directory("holdout", category))
    return {file.uri.rpartition("/")[2]: file.uri for file in sorted(files)}
