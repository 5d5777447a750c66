"""Finds the annotation files of a data set, and the images that they describe."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from xml.etree import ElementTree

from faultline import filesystem
from faultline.datasets.annotations.annotation import Annotation, translate_parse_errors
from faultline.datasets.annotations.json_formats import parse_coco, parse_labelme
from faultline.datasets.annotations.real_iad import read_real_iad
from faultline.datasets.annotations.xml_formats import parse_cvat, parse_voc
from faultline.datasets.annotations.yolo import iterate_yolo_directories
from faultline.datasets.labels import SPLITS, normalize_name
from faultline.datasets.listing import DirectoryPath, Listing, get_name, get_stem
from faultline.datasets.samples import Split
from faultline.errors import FaultlineError
from faultline.filesystem import FileInfo
from faultline.prefetch import prefetch_map

# A damaged file is still recognized by these, so that it is an error and is not skipped.
_FORMAT_SIGNATURES = {
    "labelme": (b'"shapes"',),
    "COCO": (b'"images"', b'"file_name"'),
    "CVAT": (b"<annotations>", b"<image "),
    "Pascal VOC": (b"<annotation", b"<filename"),
}
_SINGLE_IMAGE_FORMATS = ("labelme", "Pascal VOC")
_WRAPPER_DIRECTORY = re.compile(r"(?i)ann(otation)?s?|(label|json|xml|img|(jpeg)?image)s?|labelme")
_LABEL_FILE_NAME = re.compile(r"(.*annotation.*|via_.*|labels|_?classes)\.(csv|json|xml)")
_MAX_PROBED_FILES = 20


@dataclass
class AnnotationSet:
    by_uri: dict[str, Annotation] = field(default_factory=dict)
    roots: set[DirectoryPath] = field(default_factory=set)  # of the exports
    # Files that are named like annotations but were not read, by the root that they apply to.
    unread_uris: dict[DirectoryPath, str] = field(default_factory=dict)


def find_annotations(listing: Listing) -> AnnotationSet:
    result, index = AnnotationSet(read_real_iad(listing)), _ImageIndex(listing)
    for root, annotations in iterate_yolo_directories(listing):
        result.roots.add(_strip_wrappers(root))
        result.by_uri |= annotations
    for path, files in listing.documents.items():
        unread = {file.uri for file in files if _LABEL_FILE_NAME.fullmatch(get_name(file.uri))}
        for file, format_name, entries in _iterate_documents(files):
            unread.discard(file.uri)
            split = _find_split(file, format_name)
            matches = {
                uri: replace(annotation, split=split)
                for image_path, annotation in entries.items()
                if (uri := index.find_image(file, format_name, image_path, split))
            }
            if not matches and any(annotation.objects for annotation in entries.values()):
                raise FaultlineError(
                    f"{filesystem.redact_credentials(file.uri)} annotates {min(entries)!r}, but no "
                    "image that it names is in its export: move the file beside the images or into "
                    "annotations/, or remove it."
                )
            for uri, annotation in matches.items():
                result.roots.add(
                    _strip_wrappers(_get_common_path(path, listing.get_directory(uri)))
                )
                if previous := result.by_uri.get(uri):
                    annotation = _merge_annotations(previous, annotation)
                result.by_uri[uri] = annotation
        if unread:
            result.unread_uris[_strip_wrappers(path)] = min(unread)
    return result


class _ImageIndex:
    def __init__(self, listing: Listing) -> None:
        self._listing = listing

    @cached_property
    def _uris_by_stem(self) -> dict[str, list[str]]:
        uris = defaultdict(list)
        for files in self._listing.images.values():
            for file in files:
                uris[get_stem(file.uri)].append(file.uri)
        return uris

    def find_image(
        self, document: FileInfo, format_name: str, image_path: str, split: Split | None
    ) -> str | None:
        """Exports hold paths from another machine, so the closest match of the name is taken."""
        names = [normalize_name(name) for name in re.split(r"[/\\]", image_path)]
        directory = self._listing.get_directory(document.uri)
        candidates = []
        if format_name in _SINGLE_IMAGE_FORMATS:  # the pair may have been renamed since
            candidates += self._uris_by_stem.get(get_stem(document.uri), [])
        candidates += self._uris_by_stem.get(get_stem(names[-1]), [])

        def get_rank(uri: str) -> tuple[int, ...]:
            image_directory = self._listing.get_directory(uri)
            image_names = [*map(normalize_name, image_directory), get_name(uri)]
            return (
                len(_get_common_path(directory, image_directory)),
                get_stem(uri) == get_stem(document.uri),
                len(_get_common_path(names[::-1], image_names[::-1])),
                split is not None and _parse_split("/".join(image_directory)) == split,
                image_directory == directory,
            )

        prefix = "/".join((self._listing.root, *_strip_wrappers(directory), ""))
        ranks = {uri: get_rank(uri) for uri in candidates if uri.startswith(prefix)}
        best_rank = max(ranks.values(), default=None)
        best = [uri for uri, rank in ranks.items() if rank == best_rank]
        if len(best) > 1:
            raise FaultlineError(
                filesystem.redact_credentials(
                    f"{document.uri} annotates {image_path!r}, which matches both {best[0]} and "
                    f"{best[1]}: give the image's directory in the annotation."
                )
            )
        return best[0] if best else None


def _iterate_documents(
    files: Sequence[FileInfo],
) -> Iterator[tuple[FileInfo, str, dict[str, Annotation]]]:
    """Yields each annotation file of one directory, with its format and its entries.

    A camera may write a sidecar for each image, so not all are read unless a sample is recognized.
    """
    files = [file for file in files if get_name(file.uri).endswith((".json", ".xml"))]
    largest = sorted(files, key=lambda file: -file.size)[:_MAX_PROBED_FILES]
    if len(files) > len(largest) and not any(map(_read_document, largest)):
        return
    for file, document in zip(files, prefetch_map(_read_document, files), strict=True):
        if document:
            yield file, *document


def _read_document(file: FileInfo) -> tuple[str, dict[str, Annotation]] | None:
    data = filesystem.read_bytes(file.uri) if file.size else b""
    ascii_data = data.replace(b"\x00", b"")  # UTF-16
    for format_name, signatures in _FORMAT_SIGNATURES.items():
        if all(signature in ascii_data for signature in signatures):
            with translate_parse_errors(file.uri, format_name):
                return format_name, _parse_document(format_name, data)
    return None


def _parse_document(format_name: str, data: bytes) -> dict[str, Annotation]:
    match format_name:
        case "labelme":
            return parse_labelme(json.loads(data))
        case "COCO":
            return parse_coco(json.loads(data))
        case "CVAT":
            return parse_cvat(ElementTree.fromstring(data))
    return parse_voc(ElementTree.fromstring(data))


def _merge_annotations(first: Annotation, second: Annotation) -> Annotation:
    """Keeps the objects of both, and the shapes that share the first's coordinate system."""
    if not first.objects:
        return replace(second, split=first.split or second.split)
    objects = ((n, shape if second.size == first.size else None) for n, shape in second.objects)
    return replace(first, objects=(*first.objects, *objects), split=first.split or second.split)


def _find_split(file: FileInfo, format_name: str) -> Split | None:
    """Returns the split in a name such as instances_val2017.json."""
    return None if format_name in _SINGLE_IMAGE_FORMATS else _parse_split(get_stem(file.uri))


def _parse_split(text: str) -> Split | None:
    return next((SPLITS[w] for w in re.findall("[a-z]+", text.lower()) if w in SPLITS), None)


def _strip_wrappers(path: DirectoryPath) -> DirectoryPath:
    """Returns the part of `path` above its annotations/, labels/ or images/ directory."""
    return next((path[:i] for i, n in enumerate(path) if _WRAPPER_DIRECTORY.fullmatch(n)), path)


def _get_common_path(first: Sequence[str], second: Sequence[str]) -> DirectoryPath:
    return tuple(
        name for name, _ in takewhile(lambda p: p[0] == p[1], zip(first, second, strict=False))
    )
