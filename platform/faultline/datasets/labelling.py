"""Labels each image of one category from its directory, its masks or its annotation."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from faultline.datasets.annotations.annotation import Annotation
from faultline.datasets.annotations.discovery import AnnotationSet
from faultline.datasets.directory_tree import DirectoryLabel, DirectoryTree
from faultline.datasets.labels import Vocabulary
from faultline.datasets.listing import DirectoryPath, Listing, get_stem
from faultline.datasets.mask_files import ImageKey, find_adjacent_masks, is_blank_mask, pair_masks
from faultline.datasets.samples import (
    CategoryDataset,
    DirectoryReading,
    MaskSource,
    Sample,
    get_default_split,
    merge_readings,
)
from faultline.datasets.shapes import ShapeSet
from faultline.errors import UsageError
from faultline.filesystem import FileInfo, redact_credentials
from faultline.prefetch import prefetch_map

_BACKGROUND_CLASSES = ("background", "ignore")
# A mask without a split in its path belongs to a test image rather than to a namesake.
_PAIRING_ORDER = (None, "test", "train", "validation")


class _ImageLabel(NamedTuple):
    defective: bool
    defect_type: str | None = None
    mask: MaskSource | None = None


@dataclass
class CategoryLabeller:
    listing: Listing
    tree: DirectoryTree
    vocabulary: Vocabulary
    annotations: AnnotationSet
    root: DirectoryPath
    paths: list[DirectoryPath]
    # Keys that data.labels lacks, with the reason. The data set is invalid unless this is empty.
    unclear_names: dict[str, str] = field(default_factory=dict)

    def build_dataset(self, name: str) -> CategoryDataset:
        labels = {path: self.tree.label_directory(self.root, path) for path in self.paths}
        images, mask_uris, masks = self._separate_masks(labels)
        unlabelled_masks = [
            uri
            for path, files in images.items()
            if labels[path].role not in ("good", "defective")
            for file in files
            for uri in masks.get(file.uri, ())
        ]
        are_blank = prefetch_map(is_blank_mask, unlabelled_masks)
        blank_masks = {
            u for u, is_blank in zip(unlabelled_masks, are_blank, strict=True) if is_blank
        }
        paired = {uri for uris in masks.values() for uri in uris}
        dataset = CategoryDataset(name, unmatched_masks=sorted(mask_uris - paired))

        readings = []
        for path, directory in labels.items():
            shown = "/".join(path[len(self.root) : directory.depth]) or "."
            files = images.get(path, [])
            other_count = len(self.listing.images[path]) - len(files)
            other = DirectoryReading(shown, "ignored" if directory.role == "ignored" else "mask")
            readings += [other] * other_count
            own_labels = {
                file.uri: label
                for file in files
                if (label := self._label_image(file, directory, masks.get(file.uri), blank_masks))
            }
            default = (
                self._get_default_label(path, directory, own_labels, dataset) if files else None
            )
            for file in files:
                if label := own_labels.get(file.uri, default):
                    dataset.samples.append(sample := self._make_sample(file, directory, label))
                    readings.append(DirectoryReading.from_sample(shown, sample))
                else:
                    dataset.unlabelled_uris.append(file.uri)
                    readings.append(DirectoryReading(shown, "unlabelled"))
        dataset.samples.sort(key=lambda sample: sample.file)
        dataset.directories = merge_readings(readings)
        return dataset

    def _separate_masks(
        self, labels: dict[DirectoryPath, DirectoryLabel]
    ) -> tuple[dict[DirectoryPath, list[FileInfo]], set[str], dict[str, tuple[str, ...]]]:
        """Returns the images by directory, the masks that need an image, and each image's masks."""
        listed = {a.mask_uri for a in self.annotations.by_uri.values() if a.mask_uri}
        files = {
            path: [f for f in self.listing.images[path] if f.uri not in listed] for path in labels
        }
        image_paths = [p for p, label in labels.items() if label.role not in ("mask", "ignored")]
        adjacent = find_adjacent_masks(files[path] for path in image_paths)
        images = {path: [f for f in files[path] if f.uri not in adjacent] for path in image_paths}

        def make_keys(path: DirectoryPath, files: list[FileInfo]) -> dict[str, ImageKey]:
            split, subdirectories = labels[path].split, labels[path].subdirectories
            return {file.uri: ImageKey(split, subdirectories, get_stem(file.uri)) for file in files}

        image_keys: dict[str, ImageKey] = {}
        mask_keys: dict[str, ImageKey] = {}
        for path in sorted(
            labels,
            key=lambda p: (labels[p].role != "defective", _PAIRING_ORDER.index(labels[p].split)),
        ):
            if labels[path].role == "mask" and not self._has_good_name(path):
                mask_keys |= make_keys(path, files[path])
            elif path in images and labels[path].role != "good":
                image_keys |= make_keys(path, images[path])
        masks = defaultdict(tuple, pair_masks(image_keys, mask_keys))
        for mask_uri, image_uri in adjacent.items():
            if image_uri:
                masks[image_uri] += (mask_uri,)
        return images, mask_keys.keys() | adjacent.keys(), dict(masks)

    def _has_good_name(self, path: DirectoryPath) -> bool:
        depths = range(len(self.root) + 1, len(path) + 1)
        return any(self.tree.get_meaning(path[:depth]).role == "good" for depth in depths)

    def _label_image(
        self,
        file: FileInfo,
        directory: DirectoryLabel,
        mask_uris: tuple[str, ...] | None,
        blank_masks: set[str],
    ) -> _ImageLabel | None:
        """Returns the label that the image's own annotation or masks give, if any."""
        mask = mask_uris and (mask_uris[0] if len(mask_uris) == 1 else mask_uris)
        if annotation := self.annotations.by_uri.get(file.uri):
            label = self._resolve_annotation(annotation, directory, file)
            if label.defective or annotation.overrides_directory:
                return label._replace(mask=label.mask or mask) if label.defective else label
            if directory.role != "defective" and not mask_uris:
                return label
        if not mask_uris or directory.role == "good":
            return None
        if blank_masks.issuperset(mask_uris):
            return _ImageLabel(defective=False)
        return _ImageLabel(True, directory.defect_type, mask)

    def _resolve_annotation(
        self, annotation: Annotation, directory: DirectoryLabel, file: FileInfo
    ) -> _ImageLabel:
        defect_types, shapes = [], []
        for name, shape in annotation.objects:
            meaning = self.vocabulary.get_meaning([name])
            is_background = name.strip("_ ").lower() in _BACKGROUND_CLASSES
            if meaning.role in ("good", "ignored") or (is_background and not meaning.is_configured):
                continue
            if meaning.role == "ambiguous":
                self.unclear_names.setdefault(name, f"the class {name!r} may mean good")
            elif directory.role == "good" and not annotation.overrides_directory:
                reason = f"the class {name!r} marks {file.uri}, whose directory says good"
                self.unclear_names.setdefault(name, reason)
            defect_types.append(meaning.defect_type if meaning.role == "defective" else name)
            shapes += [shape] if shape else []
        if not defect_types:
            return _ImageLabel(defective=False)
        counts = Counter(filter(None, defect_types))
        directory_type = directory.defect_type if directory.role == "defective" else None
        return _ImageLabel(
            True,
            counts.most_common(1)[0][0] if counts else directory_type,
            ShapeSet(tuple(shapes), annotation.size) if shapes else annotation.mask_uri,
        )

    def _get_default_label(
        self,
        path: DirectoryPath,
        directory: DirectoryLabel,
        own_labels: dict[str, _ImageLabel],
        dataset: CategoryDataset,
    ) -> _ImageLabel | None:
        """Returns the label of the directory's images that have no annotation or mask."""
        if directory.role in ("good", "defective"):
            return _ImageLabel(directory.role == "defective", directory.defect_type)
        if own_labels:
            # Where only the defects are annotated, the remaining images are the good ones.
            annotations = list(filter(None, map(self.annotations.by_uri.get, own_labels)))
            has_only_defects = all(label.defective for label in own_labels.values())
            is_complete = not dataset.unmatched_masks and not any(
                a.lists_good_images for a in annotations
            )
            is_mixed = directory.role == "neutral" or bool(annotations)
            return _ImageLabel(False) if has_only_defects and is_complete and is_mixed else None
        if directory.role != "neutral":
            key = "/".join(path[: directory.depth])
            self.unclear_names[key] = f"no known layout labels {key}/"
            return None
        is_bare = not directory.split and not self.tree.has_layout(self.root)
        if not is_bare and directory.split != "train":
            return None
        self._check_unused_labels(path, dataset.unmatched_masks if is_bare else [])
        return _ImageLabel(defective=False)

    def _check_unused_labels(self, path: DirectoryPath, unmatched_masks: list[str]) -> None:
        """Raises if a file suggests that not all images of the directory `path` are good."""
        problems = [f"the mask {uri} fits no image by name" for uri in unmatched_masks[:1]]
        problems += [
            f"{uri} is not in a supported annotation format"
            for root, uri in self.annotations.unread_uris.items()
            if path[: len(root)] == root
        ]
        if problems:
            raise UsageError(
                redact_credentials(
                    f"The images in {'/'.join((self.listing.root, *path))} have no label, and "
                    f"{problems[0]}. If it is a manifest, pass it as DATA; if the images are all "
                    "good, move them into good/."
                )
            )

    def _make_sample(self, file: FileInfo, directory: DirectoryLabel, label: _ImageLabel) -> Sample:
        annotation = self.annotations.by_uri.get(file.uri)
        split = directory.split or (annotation and annotation.split)
        return Sample(
            file,
            split or get_default_split(label.defective),
            label.defective,
            label.mask,
            defect_type=label.defect_type,
        )
