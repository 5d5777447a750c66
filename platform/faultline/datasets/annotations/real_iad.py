"""Reads the split files of Real-IAD, which label each camera's view of a part separately."""

import json
import re

from faultline import filesystem
from faultline.datasets.annotations.annotation import Annotation, translate_parse_errors
from faultline.datasets.labels import SPLITS
from faultline.datasets.listing import Listing

_GOOD_PART_DIRECTORY = re.compile(r"(.*)/OK/S\d+")
_SPLIT_DIRECTORIES = ("realiad_jsons/realiad_jsons", "realiad_jsons")
_MAX_ANCESTOR_LEVELS = 3


def read_real_iad(listing: Listing) -> dict[str, Annotation]:
    """Returns annotations by image URI. The split files may lie above the listing's root."""
    directories = ("/".join((listing.root, *path)) for path in listing.images)
    matches = filter(None, map(_GOOD_PART_DIRECTORY.fullmatch, directories))
    annotations = {}
    for directory in {match[1] for match in matches}:
        if not (uri := _find_split_file(directory)):
            continue
        with translate_parse_errors(uri, "Real-IAD split"):
            document = json.loads(filesystem.read_bytes(uri))
            for split in ("train", "test"):
                for item in document.get(split, []):
                    annotations[f"{directory}/{item['image_path']}"] = Annotation(
                        ((item["anomaly_class"], None),),
                        split=SPLITS[split],
                        mask_uri=item.get("mask_path") and f"{directory}/{item['mask_path']}",
                        overrides_directory=True,
                    )
    return annotations


def _find_split_file(category_directory: str) -> str | None:
    ancestor, _, name = category_directory.rpartition("/")
    for _ in range(_MAX_ANCESTOR_LEVELS):
        for directory in _SPLIT_DIRECTORIES:
            if file := filesystem.stat_file(f"{ancestor}/{directory}/{name}.json"):
                return file.uri
        ancestor = ancestor.rpartition("/")[0]
        if ancestor.endswith("/"):  # above the bucket
            break
    return None
