"""Finds the problems of a data set from the metadata of its images."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np

from faultline.datasets.samples import CategoryDataset
from faultline.images.bit_depth import infer_bit_depth
from faultline.images.metadata import ImageMetadata

_BLANK_CONTRAST_RATIO = 0.1  # of the median contrast
_MAX_LISTED_FILES = 10


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    files: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [self.message, *self.files[:_MAX_LISTED_FILES]]
        if len(self.files) > _MAX_LISTED_FILES:
            lines.append(f"and {len(self.files) - _MAX_LISTED_FILES} more")
        return "\n    ".join(lines)


def select_training_images(
    names: Sequence[str],
    metadata: Sequence[ImageMetadata],
    max_count: int,
    marked_good: Set[str] = frozenset(),
) -> tuple[list[int], list[Finding]]:
    """Returns the indices of the good images to train on, in an order independent of `names`.

    Images whose digests are in `marked_good` come first, and are never skipped as blank.
    """
    findings = _report_unreadable(names, metadata)
    readable = [index for index, image in enumerate(metadata) if not image.error]
    if not readable:
        return [], findings
    first_indices: dict[str, int] = {}  # by digest
    duplicates = [
        f"{names[index]} is {names[first_indices[metadata[index].digest]]} again"
        for index in readable
        if first_indices.setdefault(metadata[index].digest, index) != index
    ]
    findings += make_findings("duplicate", "Duplicates, each learned once:", duplicates)
    blank_digests = _find_blank_digests([metadata[index] for index in readable]) - marked_good
    blank_names = [names[i] for digest, i in first_indices.items() if digest in blank_digests]
    findings += make_findings("blank", "Nearly blank, and skipped:", blank_names)
    selected = [
        first_indices[digest]
        for digest in sorted(first_indices, key=lambda d: (d not in marked_good, d))
        if digest not in blank_digests
    ]
    if len(selected) > max_count:
        findings.append(
            Finding(
                "sampled",
                f"A fixed sample of {max_count:,} of the {len(selected):,} good images is learned "
                "(training.max_images).",
            )
        )
    return selected[:max_count], findings + _report_mixed_formats(
        [metadata[index] for index in selected]
    )


def check_labels(category: CategoryDataset, metadata: Mapping[str, ImageMetadata]) -> list[Finding]:
    """Checks the test and validation images, and the masks. `metadata` is keyed by URI."""
    training_uris = {
        metadata[s.file.uri].digest: s.file.uri for s in category.samples if s.split == "train"
    }
    uris = [sample.file.uri for sample in category.samples if sample.split != "train"]
    leaks = [
        f"{uri} is {training_uris[digest]}"
        for uri in uris
        if (digest := metadata[uri].digest) and digest in training_uris
    ]
    defects = [s for s in category.samples if s.defective and s.split == "test"]
    has_masks = category.unmatched_masks or any(sample.mask for sample in defects)
    return [
        *_report_unreadable(uris, [metadata[uri] for uri in uris]),
        *make_findings("leak", "Also among the training images:", leaks),
        *make_findings(
            "missing mask",
            "No mask, so left out of the pixel metrics:",
            [sample.file.uri for sample in defects if has_masks and not sample.mask],
        ),
        *make_findings("stray mask", "Masks of no defective image:", category.unmatched_masks),
        *make_findings(
            "unlabelled",
            "Left out, since no directory, mask or annotation gives a label:",
            category.unlabelled_uris,
        ),
    ]


def make_findings(kind: str, message: str, names: Sequence[str]) -> list[Finding]:
    return [Finding(kind, message, tuple(names))] if names else []


def _find_blank_digests(metadata: Sequence[ImageMetadata]) -> set[str]:
    contrasts = {image.digest: image.contrast for image in metadata}
    # A deep image's thumbnail is scaled to its own range, so its contrast hides a blank frame.
    spans = {m.digest: m.high - m.low for m in metadata if m.low is not None and m.high is not None}
    blank_digests: set[str] = set()
    for values in filter(None, (contrasts, spans)):
        limit = _BLANK_CONTRAST_RATIO * np.quantile(list(values.values()), 0.5, method="lower")
        blank_digests.update(digest for digest, value in values.items() if value < limit)
    return blank_digests


def _report_unreadable(names: Sequence[str], metadata: Sequence[ImageMetadata]) -> list[Finding]:
    reasons = [
        f"{name}: {image.error}" for name, image in zip(names, metadata, strict=True) if image.error
    ]
    return make_findings("unreadable", "Unreadable, and skipped:", reasons)


def _report_mixed_formats(metadata: Sequence[ImageMetadata]) -> list[Finding]:
    sizes = Counter(f"{image.width}×{image.height}" for image in metadata)
    depths = Counter(map(_describe_depth, metadata))
    return [
        Finding(
            f"mixed {kind}",
            f"{len(counts)} {kind}, most often "
            + ", ".join(f"{name} ({n})" for name, n in counts.most_common(3))
            + ".",
        )
        for kind, counts in (("sizes", sizes), ("bit depths", depths))
        if len(counts) > 1
    ]


def _describe_depth(image: ImageMetadata) -> str:
    if image.peak is not None:
        return f"{infer_bit_depth(image.high or image.peak)} bits in 16"
    return "8 bits" if image.high is None else "floating point"
