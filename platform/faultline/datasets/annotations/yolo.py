"""Reads YOLO label files: one text file for each image, with coordinates from 0 to 1."""

import re
from collections.abc import Iterator, Sequence
from functools import partial

from faultline import filesystem
from faultline.datasets.annotations.annotation import (
    AnnotatedObject,
    Annotation,
    translate_parse_errors,
)
from faultline.datasets.listing import DirectoryPath, Listing, get_name, get_stem
from faultline.datasets.shapes import Shape
from faultline.filesystem import FileInfo
from faultline.prefetch import prefetch_map

_CLASS_LIST_NAMES = ("classes.txt", "labels.txt")
_LABEL_LINE = re.compile(rb"(?:\xef\xbb\xbf)?\s*\d+(?:\.0)?(?:[ \t]+[-+\d.e]+){4,}\s*$", re.M)
_MAX_COORDINATE = 1.1  # exporters let shapes overhang the frame slightly
_MAX_PROBED_FILES = 5
_YAML_NAMES = re.compile(r"^names\s*:[ \t]*(.*(?:\n(?:[ \t\]}#-].*|(?=\n)))*)", re.M)
_YAML_ITEM = re.compile(
    r"""(?:-\s+)?(?:["']?(\d+)["']?\s*:\s*)?(?:"([^"]*)"|'([^']*)'|([^\s,\[\]{}][^,\]}\n]*))"""
)


def iterate_yolo_directories(
    listing: Listing,
) -> Iterator[tuple[DirectoryPath, dict[str, Annotation]]]:
    """Yields the export's root, and annotations by image URI, for each labelled directory.

    An image without a label file has no objects, as YOLO defines it.
    """
    for path, images in listing.images.items():
        label_path = _find_label_directory(listing, path)
        documents = listing.documents.get(label_path, [])
        files_by_stem = {get_stem(f.uri): f for f in documents if get_name(f.uri).endswith(".txt")}
        files = {i.uri: f for i in images if (f := files_by_stem.get(get_stem(i.uri)))}
        if not files:
            continue
        root, class_names = _find_class_names(listing, label_path)
        if label_path == path and not class_names and not _has_label_lines(list(files.values())):
            continue  # a camera's own text files
        annotations = dict.fromkeys((image.uri for image in images), Annotation(()))
        parsed = prefetch_map(partial(_read_label_file, class_names), files.values())
        yield root, annotations | dict(zip(files, parsed, strict=True))


def _find_label_directory(listing: Listing, path: DirectoryPath) -> DirectoryPath:
    """Returns `path` with its last images/ replaced by labels/, if that directory exists."""
    for depth in reversed(range(len(path))):
        if path[depth].lower() in ("images", "jpegimages"):
            for name in ("labels", "Labels"):
                if (label_path := (*path[:depth], name, *path[depth + 1 :])) in listing.documents:
                    return label_path
    return (*path, "labels") if (*path, "labels") in listing.documents else path


def _find_class_names(
    listing: Listing, label_path: DirectoryPath
) -> tuple[DirectoryPath, dict[int, str]]:
    """Returns the nearest directory at or above `label_path` that names the classes."""
    for depth in reversed(range(len(label_path) + 1)):
        for file in listing.documents.get(label_path[:depth], []):
            name = get_name(file.uri)
            is_yaml = name.endswith((".yaml", ".yml"))
            if not (is_yaml or name in _CLASS_LIST_NAMES or name.endswith(".names")):
                continue
            with translate_parse_errors(file.uri, "UTF-8 YOLO class list"):
                lines = filesystem.read_bytes(file.uri).decode("utf-8-sig").splitlines()
            class_names = (
                _parse_yaml_names("\n".join(lines))
                if is_yaml
                else dict(enumerate(filter(None, map(str.strip, lines))))
            )
            if class_names:
                return label_path[:depth], class_names
    return label_path, {}


def _parse_yaml_names(text: str) -> dict[int, str]:
    """Reads the list or mapping `names`. The core package may not import a YAML library."""
    match = _YAML_NAMES.search(text)
    value = re.sub(r"(?m)(?:^|\s)#.*", "", match[1] if match else "").strip()
    items = _YAML_ITEM.findall(" ".join(value.split()) if value.startswith(("[", "{")) else value)
    return {int(key or index): "".join(name).strip() for index, (key, *name) in enumerate(items)}


def _has_label_lines(files: Sequence[FileInfo]) -> bool:
    probed = [file for file in files if file.size > 2][:_MAX_PROBED_FILES]
    return any(_LABEL_LINE.match(filesystem.read_bytes(file.uri)) for file in probed)


def _read_label_file(class_names: dict[int, str], file: FileInfo) -> Annotation:
    with translate_parse_errors(file.uri, "YOLO label"):
        lines = filesystem.read_bytes(file.uri).decode("utf-8-sig").splitlines()
        objects = (_parse_label_line(line, class_names) for line in lines if line.strip())
        return Annotation(tuple(objects), (1, 1))


def _parse_label_line(line: str, class_names: dict[int, str]) -> AnnotatedObject:
    index, *values = map(float, line.split())
    if len(values) < 4 or max(map(abs, values)) > _MAX_COORDINATE:
        raise ValueError(f"expected a class index and coordinates from 0 to 1, got {line[:80]!r}")
    name = class_names.get(int(index), f"class {index:.0f}")
    if len(values) >= 6:
        return name, Shape("polygon", tuple(values[: len(values) // 2 * 2]))
    x, y, width, height = values[:4]  # a fifth value is a confidence
    return name, Shape("box", (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
