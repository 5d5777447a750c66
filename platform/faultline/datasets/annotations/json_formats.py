"""Parses COCO and labelme documents into annotations, keyed by the image's path."""

import base64
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any, Literal

import numpy as np

from faultline.datasets.annotations.annotation import AnnotatedObject, Annotation
from faultline.datasets.shapes import Shape
from faultline.images.decode import Size
from faultline.images.limits import check_pixel_count
from faultline.images.masks import decode_mask

_LABELME_KINDS: dict[str, Literal["box", "circle", "line"]] = {
    "rectangle": "box",
    "circle": "circle",
    **dict.fromkeys(("line", "linestrip", "point", "points"), "line"),
}


def parse_coco(document: dict[str, Any]) -> dict[str, Annotation]:
    if "annotations" not in document:  # an unlabelled split
        return {}
    class_names = {str(c["id"]): str(c["name"]) for c in document["categories"]}
    objects: dict[str, list[AnnotatedObject]] = defaultdict(list)
    for item in document["annotations"]:
        name = class_names[str(item["category_id"])]
        shapes: list[Shape | None] = [*_iterate_coco_shapes(item)]
        objects[str(item["image_id"])] += [(name, shape) for shape in shapes or [None]]
    if unknown_ids := objects.keys() - {str(image["id"]) for image in document["images"]}:
        raise ValueError(f"an annotation has image_id {min(unknown_ids)}, which no image has")
    return {
        image["file_name"]: Annotation(
            tuple(objects[str(image["id"])]),
            _get_size(image.get("width"), image.get("height")),
            lists_good_images=True,
        )
        for image in document["images"]
    }


def parse_labelme(document: dict[str, Any]) -> dict[str, Annotation]:
    size = _get_size(document.get("imageWidth"), document.get("imageHeight"))
    objects: list[AnnotatedObject] = [
        (name, None) for name, is_set in (document.get("flags") or {}).items() if is_set
    ]
    objects += [(str(s["label"]), _parse_labelme_shape(s, size)) for s in document["shapes"]]
    return {document.get("imagePath") or "": Annotation(tuple(objects), size)}


def _get_size(width: Any, height: Any) -> Size | None:
    return (int(width), int(height)) if width and height else None


def _iterate_coco_shapes(item: dict[str, Any]) -> Iterator[Shape]:
    segmentation = item.get("segmentation")
    if isinstance(segmentation, dict):
        counts = segmentation["counts"]
        yield Shape("runs", _decompress_runs(counts) if isinstance(counts, str) else tuple(counts))
    elif segmentation and any(segmentation):
        for polygon in segmentation if isinstance(segmentation[0], list) else [segmentation]:
            yield Shape("polygon", tuple(map(float, polygon)))
    elif item.get("bbox"):
        left, top, width, height = map(float, item["bbox"])
        yield Shape("box", (left, top, left + width, top + height))


def _decompress_runs(text: str) -> tuple[int, ...]:
    """Each length is a signed base-32 varint, and from the fourth on a difference."""
    lengths: list[int] = []
    value = shift = 0
    for character in text:
        digit = ord(character) - ord("0")
        value |= (digit & 0x1F) << shift
        shift += 5
        if not digit & 0x20:
            value -= 1 << shift if digit & 0x10 else 0
            lengths.append(value + lengths[-2] if len(lengths) > 2 else value)
            value = shift = 0
    return tuple(lengths)


def _parse_labelme_shape(item: dict[str, Any], size: Size | None) -> Shape:
    values = tuple(map(float, chain.from_iterable(item["points"])))
    if item.get("shape_type") == "mask" and size:
        return _encode_runs(base64.b64decode(item["mask"]), int(values[0]), int(values[1]), size)
    if item.get("shape_type") == "rectangle" and len(values) == 8:  # X-AnyLabeling
        return Shape("polygon", values)
    return Shape(_LABELME_KINDS.get(item.get("shape_type", ""), "polygon"), values)


def _encode_runs(patch_data: bytes, left: int, top: int, size: Size) -> Shape:
    """Converts a mask image whose top left corner is at (`left`, `top`)."""
    check_pixel_count(*size)
    columns = np.zeros(size, bool)
    patch, window = decode_mask(patch_data).T, columns[max(left, 0) :, max(top, 0) :]
    window[: patch.shape[0], : patch.shape[1]] = patch[: window.shape[0], : window.shape[1]]
    starts = np.flatnonzero(np.diff(columns.ravel(), prepend=False))
    return Shape("runs", tuple(np.diff([0, *starts, columns.size]).tolist()))
