"""Parses Pascal VOC and CVAT documents into annotations, keyed by the image's path."""

import re
from xml.etree.ElementTree import Element

from faultline.datasets.annotations.annotation import AnnotatedObject, Annotation
from faultline.datasets.shapes import Shape


def parse_voc(document: Element) -> dict[str, Annotation]:
    objects = []
    for item in document.findall("object"):
        corners = (item.findtext(f"bndbox/{n}", "") for n in ("xmin", "ymin", "xmax", "ymax"))
        objects.append((item.findtext("name", "").strip(), Shape("box", (*map(float, corners),))))
    width, height = (int(float(document.findtext(f"size/{n}") or 0)) for n in ("width", "height"))
    size = (width, height) if width and height else None
    return {document.findtext("filename", ""): Annotation(tuple(objects), size)}


def parse_cvat(document: Element) -> dict[str, Annotation]:
    return {
        image.attrib["name"]: Annotation(
            tuple(map(_parse_cvat_object, image)),
            (int(image.attrib["width"]), int(image.attrib["height"])),
            lists_good_images=True,
        )
        for image in document.findall("image")
    }


def _parse_cvat_object(item: Element) -> AnnotatedObject:
    """Any other element than a box, polygon, polyline or points labels the whole image."""
    label = item.attrib["label"]
    if item.tag == "box":
        corners = (float(item.attrib[name]) for name in ("xtl", "ytl", "xbr", "ybr"))
        return label, Shape("box", tuple(corners))
    if item.tag in ("polygon", "polyline", "points"):
        values = tuple(map(float, re.split("[,;]", item.attrib["points"])))
        return label, Shape("polygon" if item.tag == "polygon" else "line", values)
    return label, None
