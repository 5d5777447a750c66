"""Assigns a category's images to training, the holdout, labelled defects and evaluation."""

import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace

import numpy as np

from faultline import filesystem
from faultline.datasets.layouts import LAYOUTS_HELP
from faultline.datasets.masks import read_mask
from faultline.datasets.samples import CategoryDataset, Sample
from faultline.datasets.validation import (
    Finding,
    check_labels,
    make_findings,
    select_training_images,
)
from faultline.errors import FaultlineError, ImageError
from faultline.hashing import compute_sha256
from faultline.images.masks import Mask
from faultline.images.metadata import ImageMetadata
from faultline.prefetch import prefetch_map
from faultline.storage.feedback import Box, Feedback, Mark
from faultline.storage.holdout import compute_holdout_size, select_holdout
from faultline.storage.home import Home

_MIN_GOOD_MARK_LIMIT = 20  # even a set of a few images learns this many marks


@dataclass(frozen=True)
class PlannedImage:
    sample: Sample
    metadata: ImageMetadata
    box: Box | None = None  # drawn in the console
    mask_digest: str | None = None  # None without a readable mask

    @property
    def uri(self) -> str:
        return self.sample.file.uri

    @property
    def digest(self) -> str:
        return self.metadata.digest

    @property
    def label_key(self) -> tuple[object, ...]:
        """All that identifies the image and its label, apart from its location."""
        return (
            self.digest,
            self.sample.defective,
            self.sample.defect_type,
            self.box,
            self.mask_digest,
        )

    def read_mask(self) -> Mask | None:
        width, height = self.metadata.width, self.metadata.height
        if not self.box:
            return read_mask(self.sample, (width, height))
        left, top, right, bottom = self.box
        mask = np.zeros((height, width), bool)
        rows = slice(int(top * height), math.ceil(bottom * height))
        mask[rows, int(left * width) : math.ceil(right * width)] = True
        return mask


@dataclass(frozen=True)
class HoldoutRequest:
    fraction: float = 0.0
    current_digests: Set[str] = frozenset()
    trained_digests: Set[str] = frozenset()  # the champion's


@dataclass(frozen=True)
class ImageSelection:
    train_images: tuple[PlannedImage, ...]  # good
    defects: tuple[PlannedImage, ...]  # labelled, and also trained on
    held_out: tuple[PlannedImage, ...]
    test_images: tuple[PlannedImage, ...]
    validation: tuple[PlannedImage, ...]
    findings: tuple[Finding, ...]


def add_marked_images(
    home: Home, dataset: CategoryDataset, marks: Mapping[str, Mark]
) -> CategoryDataset:
    """Adds the stored copy of each marked image as a training sample."""
    feedback = Feedback(home, dataset.name)
    copies = prefetch_map(filesystem.stat_file, map(feedback.get_image_uri, marks))
    marked = [
        Sample(
            file,
            "train",
            defective=mark.label == "defective",
            is_marked_good=mark.label == "good",
            defect_type=mark.defect_type,
        )
        for mark, file in zip(marks.values(), copies, strict=True)
        if file
    ]
    return replace(dataset, samples=[*marked, *dataset.samples])


def select_images(
    dataset: CategoryDataset,
    metadata: Mapping[str, ImageMetadata],
    marks: Mapping[str, Mark],
    max_good_count: int,
    holdout: HoldoutRequest,
) -> ImageSelection:
    """A mark overrides the data set's label, and a defective label overrides a good one."""
    images = [PlannedImage(sample, metadata[sample.file.uri]) for sample in dataset.samples]
    training = [image for image in images if image.sample.split == "train"]
    marked_good = {i.digest: i for i in training if i.sample.is_marked_good and i.digest}
    defects, defect_findings = _select_defects(
        [i for i in training if i.sample.defective and i.digest not in marked_good], marks
    )
    defect_digests = {image.digest for image in defects}
    labelled_good = [i for i in training if not i.sample.defective]
    conflicts = [i.uri for i in labelled_good if i.digest in defect_digests - marks.keys()]
    excluded_digests = defect_digests | marked_good.keys()
    excluded_digests |= {digest for digest, mark in marks.items() if mark.label == "defective"}
    candidates = [image for image in labelled_good if image.digest not in excluded_digests]

    # Only unmarked images calibrate the thresholds, so they keep at least half of the sample.
    unmarked_count = min(max_good_count, len({image.digest for image in candidates} - {""}))
    holdout_size = compute_holdout_size(unmarked_count, holdout.fraction)
    max_mark_count = min(
        (max_good_count - holdout_size) // 2,
        max(unmarked_count - holdout_size, _MIN_GOOD_MARK_LIMIT),
    )
    newest_first = sorted(marked_good, key=lambda d: marks[d].when if d in marks else "")[::-1]
    candidates += [marked_good[digest] for digest in newest_first[:max_mark_count]]
    indices, findings = select_training_images(
        [image.uri for image in candidates],
        [image.metadata for image in candidates],
        max_good_count,
        marked_good.keys(),
    )
    if len(marked_good) > max_mark_count:
        message = f"The newest {max_mark_count:,} of {len(marked_good):,} good marks are learned."
        findings.append(Finding("sampled", message))
    findings += check_labels(dataset, metadata) + defect_findings
    findings += make_findings("conflict", "Also labelled defective, so not good:", conflicts)
    good = [candidates[index] for index in indices]
    if not good:
        lines = ["There is no readable good image to learn from.", *findings, LAYOUTS_HELP]
        raise FaultlineError("\n".join(map(str, lines)))

    held_digests = select_holdout(
        [image.digest for image in good if not image.sample.is_marked_good],
        holdout.current_digests,
        holdout.trained_digests,
        holdout.fraction,
    )
    readable = [image for image in images if not image.metadata.error]
    return ImageSelection(
        tuple(image for image in good if image.digest not in held_digests),
        defects,
        tuple(image for image in good if image.digest in held_digests),
        tuple(image for image, _ in _hash_masks(i for i in readable if i.sample.split == "test")),
        tuple(image for image in readable if image.sample.split == "validation"),
        tuple(findings),
    )


def _select_defects(
    images: list[PlannedImage], marks: Mapping[str, Mark]
) -> tuple[tuple[PlannedImage, ...], list[Finding]]:
    """One image for each digest, with the most detailed label that any of its copies has."""
    unreadable = [f"{i.uri}: {i.metadata.error}" for i in images if i.metadata.error]
    defects: dict[str, PlannedImage] = {}
    mask_errors = []
    for image, mask_error in _hash_masks(i for i in images if not i.metadata.error):
        if mask_error:
            mask_errors.append(f"{image.uri}: {mask_error}")
            image = replace(image, sample=replace(image.sample, mask=None))
        first = defects.get(image.digest, image)
        located = first if first.sample.mask else image
        defect_type = first.sample.defect_type or image.sample.defect_type
        defects[image.digest] = replace(
            located,
            sample=replace(located.sample, defect_type=defect_type),
            box=marks[image.digest].box if image.digest in marks else None,
        )
    return tuple(defects[digest] for digest in sorted(defects)), [
        *make_findings("unreadable", "Unreadable defects, skipped:", unreadable),
        *make_findings("unreadable", "Learned without their unreadable masks:", mask_errors),
    ]


def _hash_masks(images: Iterable[PlannedImage]) -> Iterable[tuple[PlannedImage, str | None]]:
    """Each image with its `mask_digest`, and the error if its mask is unreadable."""

    def hash_mask(image: PlannedImage) -> tuple[PlannedImage, str | None]:
        try:
            if (mask := image.read_mask()) is None:
                return image, None
        except ImageError as error:
            return image, str(error)
        return replace(image, mask_digest=compute_sha256(np.packbits(mask).data)), None

    return prefetch_map(hash_mask, images)
