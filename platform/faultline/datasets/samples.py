"""Labelled images and the data set of one category."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from faultline.datasets.shapes import ShapeSet
from faultline.filesystem import FileInfo

Split = Literal["train", "validation", "test"]
MaskSource = str | tuple[str, ...] | ShapeSet  # a mask file's URI, several of them, or shapes

# The second row lists formats that are not decoded: such a file is an error, and is not skipped.
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm"),
    *(".gif", ".heic", ".heif", ".avif", ".jp2", ".jxl", ".dng"),
)
_SYSTEM_DIRECTORIES = frozenset(
    {"__MACOSX", "@eaDir", "#recycle", "$RECYCLE.BIN", "System Volume Information"}
)


def is_image(uri: str) -> bool:
    name = uri.rpartition("/")[2]
    return not name.startswith(".") and name.lower().endswith(_IMAGE_SUFFIXES)


def is_visible(directory: str) -> bool:
    """False for hidden directories, and those that operating systems and file servers create."""
    name = directory.rpartition("/")[2]
    return not name.startswith(".") and name not in _SYSTEM_DIRECTORIES


@dataclass(frozen=True)
class Sample:
    file: FileInfo
    split: Split
    defective: bool
    mask: MaskSource | None = None  # see datasets.masks.read_mask
    is_marked_good: bool = False  # by an operator, in the console
    defect_type: str | None = None  # None for a good image, or a label that names no type


@dataclass(frozen=True)
class DirectoryReading:
    """How `count` image files of one directory, or with one manifest label, were interpreted."""

    directory: str  # relative to the category
    role: Literal["good", "defective", "mask", "ignored", "unlabelled"]
    split: Split | None = None
    defect_type: str | None = None
    count: int = 1

    @classmethod
    def from_sample(cls, directory: str, sample: Sample) -> "DirectoryReading":
        role: Literal["good", "defective"] = "defective" if sample.defective else "good"
        return cls(directory, role, sample.split, sample.defect_type)

    def __str__(self) -> str:
        details = ", ".join(filter(None, (self.split, self.defect_type)))
        return f"{self.directory}: {self.count:,} {self.role}" + f" ({details})" * bool(details)


@dataclass
class CategoryDataset:
    name: str
    samples: list[Sample] = field(default_factory=list)
    unlabelled_uris: list[str] = field(default_factory=list)
    unmatched_masks: list[str] = field(default_factory=list)
    directories: list[DirectoryReading] = field(default_factory=list)


def merge_readings(readings: Iterable[DirectoryReading]) -> list[DirectoryReading]:
    """Counts the equal readings of single files."""
    return [
        replace(reading, count=count)
        for reading, count in sorted(Counter(readings).items(), key=lambda item: str(item[0]))
    ]


def get_default_split(defective: bool) -> Split:
    """The split of an image for which the data set names none."""
    return "test" if defective else "train"
