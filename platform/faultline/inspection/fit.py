"""`faultline.fit`: trains one category in this process."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from faultline import filesystem
from faultline.datasets.layouts import find_categories
from faultline.datasets.manifest import is_manifest
from faultline.datasets.masks import read_mask
from faultline.datasets.validation import select_training_images
from faultline.errors import FaultlineError, ImageError, UsageError
from faultline.images.decode import DecodedImage, Pixels, Size, Source, read_image, to_png
from faultline.images.masks import Mask, decode_mask
from faultline.images.metadata import ImageMetadata, read_metadata
from faultline.inspection.inspector import Inspector
from faultline.inspection.training import LabelledDefect, TrainingImage, train_inspector
from faultline.models.encoder import EncoderSpec
from faultline.models.runtime import Runtime
from faultline.prefetch import prefetch_map
from faultline.recipe import Recipe, from_dict

log = logging.getLogger(__name__)

Box = tuple[int, int, int, int]  # x, y, width and height in the upright image's pixels
Defect = Source | tuple[Source, Source | Box | None]


class _Input(NamedTuple):
    name: str
    source: Source
    defect_type: str | None = None
    read_mask: Callable[[Size], Mask | None] = lambda _: None  # given the image's size


def fit(
    good: str | os.PathLike[str] | Iterable[Source],
    recipe: Recipe | None = None,
    *,
    defects: Mapping[str | None, Iterable[Defect]] | None = None,
    labels: Mapping[str, str] | None = None,
    runtime: Runtime | None = None,
    **settings: str | Mapping[str, Any],
) -> Inspector:
    """Trains on a directory or manifest of one category, or on a list of good images.

    `defects` maps a defect type, or None, to its images, each alone or paired with a mask or a box.
    `labels` is the config's `data.labels`.
    `settings` override sections of the recipe, as in `decision={"reject_rate": 0.005}`.
    """
    recipe, runtime = _override_recipe(recipe or Recipe(), settings), runtime or Runtime()
    good_inputs, defect_inputs = _list_inputs(good, labels)
    defect_inputs += _list_defect_inputs(defects or {})
    defect_metadata = list(prefetch_map(read_metadata, [item.source for item in defect_inputs]))
    metadata = list(prefetch_map(read_metadata, [item.source for item in good_inputs]))
    indices, findings = select_training_images(
        [item.name for item in good_inputs], metadata, recipe.max_training_images
    )
    for finding in findings:
        log.warning("%s", finding)
    defect_digests = {item.digest for item in defect_metadata}
    indices = [index for index in indices if metadata[index].digest not in defect_digests]
    if not indices:
        raise FaultlineError("There is no readable good image to learn from.")
    encoding = EncoderSpec.from_recipe(recipe, [metadata[index] for index in indices])

    with tempfile.TemporaryDirectory(prefix="faultline-") as directory:
        encode = partial(_encode_images, encoding, runtime, directory)
        images = [image for _, image in encode([(good_inputs[i], metadata[i]) for i in indices])]
        if not images:
            raise FaultlineError("There is no readable good image to learn from.")
        labelled_defects = [
            LabelledDefect(image, item.defect_type, partial(_read_defect_mask, item, image.size))
            for item, image in encode(list(zip(defect_inputs, defect_metadata, strict=True)))
        ]
        inspector = train_inspector(images, recipe, encoding, runtime, defects=labelled_defects)

    for finding in inspector.card.list_findings():
        log.warning("%s", finding)
    return inspector


def _encode_images(
    encoding: EncoderSpec,
    runtime: Runtime,
    directory: str,
    inputs: Sequence[tuple[_Input, ImageMetadata]],
) -> list[tuple[_Input, TrainingImage]]:
    """Writes the features to `directory`. Skips duplicates, and images that cannot be decoded."""

    def try_decode(entry: tuple[_Input, ImageMetadata]) -> tuple[_Input, str, DecodedImage] | None:
        item, metadata = entry
        try:
            return item, metadata.digest, encoding.decode_image(item.source)
        except ImageError as error:
            log.warning("Skipped %s: %s", item.name, error)
            return None

    def read_pixels(source: Source) -> Pixels:
        return encoding.decode_image(source).pixels

    images = {}
    for results in encoding.iterate_batches(try_decode, inputs, runtime):
        batch = [result for result in results if result]
        encoded = encoding.encode_frames([decoded.pixels for *_, decoded in batch], runtime)
        for (item, digest, decoded), (features, exposure) in zip(batch, encoded, strict=True):
            np.save(path := f"{directory}/{digest}.npy", features.astype(np.float16))
            readers = partial(np.load, path), partial(read_pixels, item.source)
            images[digest] = (
                item,
                TrainingImage(item.name, digest, decoded.size, exposure, *readers),
            )
    return list(images.values())


def _override_recipe(recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    values = asdict(recipe)
    for section, override in settings.items():
        is_mergeable = isinstance(override, Mapping) and isinstance(values.get(section), dict)
        values[section] = {**values[section], **override} if is_mergeable else override
    return from_dict(Recipe, values)


def _get_name(source: Source, default: str) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else default


def _list_inputs(
    good: str | os.PathLike[str] | Iterable[Source], labels: Mapping[str, str] | None
) -> tuple[list[_Input], list[_Input]]:
    """Returns the good and the defective training images."""
    if not isinstance(good, str | os.PathLike):
        return [_Input(_get_name(s, f"image {index}"), s) for index, s in enumerate(good)], []
    root = filesystem.normalize_uri(good)
    if filesystem.stat_file(root) and not is_manifest(root):
        return [_Input(root, root)], []
    categories = find_categories(root, labels=labels)
    if len(categories) > 1:
        names = ", ".join(category.name for category in categories)
        raise FaultlineError(f"{root} holds several categories ({names}). Give `fit` one of them.")
    if uris := categories[0].unlabelled_uris:
        log.warning(
            "Left out %d images whose directories give no label, such as %s.", len(uris), uris[0]
        )
    samples = [sample for sample in categories[0].samples if sample.split == "train"]
    good_inputs, defect_inputs = (
        [
            _Input(sample.file.uri, sample.file.uri, sample.defect_type, partial(read_mask, sample))
            for sample in samples
            if sample.defective == is_defective
        ]
        for is_defective in (False, True)
    )
    return good_inputs, defect_inputs


def _list_defect_inputs(defects: Mapping[str | None, Iterable[Defect]]) -> list[_Input]:
    if not isinstance(defects, Mapping):
        raise UsageError(
            f"defects must map each defect type to a list, got {type(defects).__name__}."
        )
    inputs = []
    for defect_type, examples in defects.items():
        if not isinstance(defect_type, str | None):
            raise UsageError(f"A key of defects must be text or None, got {defect_type!r}.")
        if isinstance(examples, str | bytes | os.PathLike | np.ndarray | Image.Image):
            raise UsageError(
                f"defects[{defect_type!r}] must be a list of images, got {type(examples).__name__}."
            )
        for index, example in enumerate(examples):
            source, label = example if isinstance(example, tuple | list) else (example, None)
            name = _get_name(source, f"{defect_type or 'defect'} {index}")
            inputs.append(_Input(name, source, defect_type, partial(_convert_to_mask, label)))
    return inputs


def _convert_to_mask(label: Source | Box | None, size: Size) -> Mask | None:
    if label is None:
        return None
    if isinstance(label, tuple | list):
        x, y, width, height = map(round, label)
        mask = np.zeros(size[::-1], bool)
        mask[max(0, y) : y + height, max(0, x) : x + width] = True
        return mask
    if isinstance(label, str | os.PathLike):
        return decode_mask(read_image(filesystem.normalize_uri(label)))
    if isinstance(label, bytes):
        return decode_mask(label)
    values = np.asarray(label)
    return decode_mask(to_png(values)) if values.dtype == np.uint8 else values > values.max() / 2


def _read_defect_mask(item: _Input, size: Size) -> Mask | None:
    try:
        return item.read_mask(size)
    except ImageError as error:
        raise UsageError(f"The mask of {item.name} cannot be read: {error}") from None
