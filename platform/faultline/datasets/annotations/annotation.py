"""The annotation of one image, independent of its file format."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from xml.etree.ElementTree import ParseError

from faultline.datasets.samples import Split
from faultline.datasets.shapes import Shape
from faultline.errors import FaultlineError, ImageError
from faultline.filesystem import redact_credentials
from faultline.images.decode import Size

AnnotatedObject = tuple[str, Shape | None]  # the class name, and no shape for an image-level label


@dataclass(frozen=True)
class Annotation:
    objects: tuple[AnnotatedObject, ...]
    size: Size | None = None  # see ShapeSet.size
    split: Split | None = None
    mask_uri: str | None = None
    lists_good_images: bool = False  # so an image that the file omits has no label
    overrides_directory: bool = False


@contextmanager
def translate_parse_errors(uri: str, format_name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ParseError, ImageError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise FaultlineError(
            f"{redact_credentials(uri)} is not a valid {format_name} file: {reason}."
        ) from error
