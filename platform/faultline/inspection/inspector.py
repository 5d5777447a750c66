"""The single code path from bytes to a verdict: decode, encode, score and apply thresholds."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache, cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from faultline import filesystem
from faultline.errors import ImageError
from faultline.hashing import compute_sha256
from faultline.images.colour import describe_colour_mismatch, measure_colour
from faultline.images.decode import DecodedImage, Pixels, Size, Source
from faultline.images.exposure import Exposure, measure_exposure
from faultline.inspection import serialization
from faultline.inspection.card import BAD_EXPOSURE_SCORE, ModelCard
from faultline.inspection.held_out import calibrate_held_out, score_held_out
from faultline.inspection.maps import (
    Map,
    build_roi_mask,
    compute_anomaly_map,
    compute_top_k_mean,
)
from faultline.inspection.regions import Region, cap_by_area, find_regions, suppress_halos
from faultline.inspection.result import Inspection, Verdict
from faultline.models.encoder import EncodedImage
from faultline.models.methods import METHODS
from faultline.models.onnx_graph import register_exported_graphs
from faultline.models.part_window import Placement
from faultline.models.runtime import (
    Array,
    Batch,
    Engine,
    Graph,
    Runtime,
    compile_graph,
    is_installed,
    to_host,
)
from faultline.models.supervised.defect_types import find_type_index, pool_region
from faultline.models.tensors import serialize_tensors
from faultline.prefetch import prefetch_map
from faultline.recipe import DecisionSettings, MapSettings


class _HeadOutput(NamedTuple):
    errors: Array  # (tiles, rows, columns)
    mean_feature: Array
    features: Batch  # (tiles, rows, columns, channels), still on the device


class Inspector:
    """One category's model.

    Its tensors are the method's weights under `head.`, the good images' `held_out` token errors,
    their `mean_feature`, the training `loss` and, if there is one, the `roi`. Labelled defects add
    `held_out_defects`, and weights under `classifier.` and `types.`.
    """

    def __init__(
        self, card: ModelCard, tensors: Mapping[str, Array], runtime: Runtime | None = None
    ) -> None:
        self.card, self.tensors, self.runtime = card, dict(tensors), runtime or Runtime()

    def inspect(self, image: Source) -> Inspection:
        """A path, bytes, PIL image or array. One that cannot be scored gets the verdict `error`."""
        return self.inspect_decoded([self.decode_image(image)])[0]

    def inspect_many(self, images: Iterable[Source]) -> Iterator[Inspection]:
        """In order, decoding ahead while the network runs."""
        batches = self.card.encoding.iterate_batches(self.decode_image, images, self.runtime)
        if (
            self.runtime.device == "cuda"
        ):  # one batch is postprocessed while the GPU works on the next
            return chain.from_iterable(prefetch_map(self.inspect_decoded, batches, 2, 2))
        return chain.from_iterable(map(self.inspect_decoded, batches))

    def decode_image(self, image: Source) -> DecodedImage | ImageError:
        try:
            decoded = self.card.encoding.decode_image(image)
            self.card.baseline.check_aspect(decoded.size)
        except ImageError as error:
            return error
        return decoded

    def inspect_decoded(self, images: Sequence[DecodedImage | ImageError]) -> list[Inspection]:
        encoding = self.card.encoding
        frames = [image.pixels for image in images if isinstance(image, DecodedImage)]
        placements = list(map(encoding.locate_part, frames))
        outputs = []
        if frames:
            outputs = self._run_head(encoding.extract_features(frames, self.runtime, placements))
        results = zip(outputs, placements, strict=True)
        return [
            self._build_inspection(
                *next(results), measure_exposure(image.pixels), image.size, image.pixels.view
            )
            if isinstance(image, DecodedImage)
            else Inspection.from_error(image)
            for image in images
        ]

    def inspect_features(
        self, encoded: EncodedImage, size: Size, pixels: Pixels | Callable[[], Pixels]
    ) -> Inspection:
        """Inspects cached features. `pixels` is the decoded frame, which is read only if needed."""
        read_pixels = cache(pixels) if callable(pixels) else pixels.view
        (output,) = self._run_head(encoded.features[None].astype(np.float32, copy=False))
        placement = self.card.encoding.locate_part(read_pixels)
        return self._build_inspection(output, placement, encoded.exposure, size, read_pixels)

    def _run_head(self, features: Batch) -> list[_HeadOutput]:
        """`features` is (frames, tiles, rows, columns, channels)."""
        errors = self._head(features.reshape(-1, *features.shape[2:])).reshape(features.shape[:-1])
        return list(map(_HeadOutput, to_host(errors), to_host(features.mean((1, 2, 3))), features))

    def _build_inspection(
        self,
        output: _HeadOutput,
        placement: Placement | None,
        exposure: Exposure,
        size: Size,
        read_pixels: Callable[[], Pixels],
    ) -> Inspection:
        recipe, thresholds, baseline = self.card.recipe, self.card.thresholds, self.card.baseline
        errors = self.card.encoding.stitch_errors(output.errors, placement)
        score_map = compute_anomaly_map(errors, recipe.maps, self.tensors.get("roi"))
        score_map /= np.float32(thresholds.reject)
        score = min(compute_top_k_mean(score_map, recipe.maps.top_k), float(score_map.max()))
        if not math.isfinite(score) or not np.isfinite(score_map).all():
            return Inspection.from_error("the score is not a finite number")
        if min_area := recipe.decision.min_defect_area:
            score = cap_by_area(score, suppress_halos(score_map, recipe.maps), size, min_area)
        if exposure_warning := baseline.get_exposure_warning(exposure):
            score_map = np.maximum(score_map, BAD_EXPOSURE_SCORE)
            score, min_area = max(score, BAD_EXPOSURE_SCORE), 0
        verdict: Verdict = (
            "reject" if score >= 1 else "review" if score >= thresholds.review_score else "pass"
        )
        scores_patches = METHODS[recipe.method].scores_patches

        @cache
        def get_score_map() -> Map:
            if scores_patches or exposure_warning:
                return score_map
            return self._compute_grad_cam(read_pixels()) * np.float32(score * (1 + 1e-6))

        regions, warning = [], exposure_warning
        # Grad-CAM costs a backward pass, so OCFormer computes regions only for a reject.
        if verdict == "reject" or (verdict == "review" and scores_patches):
            region_map = get_score_map()
            if not exposure_warning:
                region_map = suppress_halos(region_map, recipe.maps)
            regions = find_regions(region_map, thresholds.review_score, size, min_area)
            if self.card.defect_types and not exposure_warning:
                regions = self._name_regions(regions, output, placement, size)
        if verdict != "pass" and baseline.colour and not warning:
            warning = describe_colour_mismatch(baseline.colour, measure_colour(read_pixels()))
        novelty = float(np.linalg.norm(output.mean_feature - self.tensors["mean_feature"]))
        defect_type = regions[0].defect_type if regions else None
        return Inspection(
            verdict,
            score,
            regions,
            None,
            warning,
            size,
            exposure,
            novelty,
            get_score_map,
            defect_type,
        )

    def _name_regions(
        self, regions: list[Region], output: _HeadOutput, placement: Placement | None, size: Size
    ) -> list[Region]:
        encoding, features = self.card.encoding, to_host(output.features)

        def find_defect_type(region: Region) -> str | None:
            coverage = encoding.compute_coverage(region.to_mask(size, encoding.map_grid), placement)
            if not coverage.any():  # outside the part window
                return None
            index = find_type_index(pool_region(features, output.errors, coverage), self.tensors)
            return None if index is None else self.card.defect_types[index]

        return [replace(region, defect_type=find_defect_type(region)) for region in regions]

    def compute_held_out_scores(self) -> list[float]:
        """Returns the held-out scores of the good images in `card.calibrated_on`."""
        scores = score_held_out(self.tensors, "held_out", self.card.recipe, self.card.encoding)
        return [score / self.card.thresholds.reject for score in scores]

    def with_decision_settings(self, decision: DecisionSettings) -> "Inspector":
        """Returns the same network with other thresholds, region of interest or minimum area."""
        card = replace(self.card, recipe=replace(self.card.recipe, decision=decision))
        tuned = Inspector(card, self.tensors, self.runtime)
        tuned.tensors.pop("roi", None)
        if (roi := build_roi_mask(card.recipe, card.encoding.map_grid)) is not None:
            tuned.tensors["roi"] = roi
        thresholds = calibrate_held_out(
            tuned.tensors,
            card.recipe,
            card.encoding,
            len(card.set_aside),
            len(card.trained_on) == 1,
        )
        tuned.card = replace(card, thresholds=thresholds)
        return tuned

    def save(self, path: str | os.PathLike[str], *, with_backbone: bool = False) -> None:
        """With its backbone, the directory loads on a machine that has no network."""
        serialization.write_model(
            filesystem.normalize_uri(path), self.card, self.tensors, with_backbone
        )

    def export_onnx(
        self, path: str | os.PathLike[str], category: str | None = None, version: int | None = None
    ) -> None:
        """Writes one ONNX file from pixels to verdict. `category` and `version` are metadata."""
        from faultline.inspection.onnx_export.pipeline import build_onnx_model

        inspector = Inspector(self.card, self.tensors, Runtime("onnx"))
        model = build_onnx_model(inspector, {"category": category, "version": version})
        filesystem.write_bytes(filesystem.normalize_uri(path), model)

    def get_graphs(self) -> dict[str, Graph]:
        """Returns every network that an inspection can run."""
        graphs = {"encoder": self.card.encoding.get_graph(self.runtime), "head": self._head}
        if not METHODS[self.card.recipe.method].scores_patches:
            graphs["grad_cam"] = self._grad_cam
        return graphs

    def warm_up(self) -> None:
        """Loads and compiles the networks, so that the first inspection does not."""
        width, height = self.card.encoding.size
        blank = np.zeros((height, width, 3), np.uint8)
        self._run_head(self.card.encoding.extract_features([blank], self.runtime))

    @property
    def weights(self) -> dict[str, Array]:
        """The head's weights."""
        return {name[5:]: value for name, value in self.tensors.items() if name.startswith("head.")}

    def _load_head(self) -> Any:
        from faultline.models.supervised.classifier import AmplifiedHead

        recipe = self.card.recipe
        head = METHODS[recipe.method].load_head(recipe, self.card.encoding, self.weights)
        return AmplifiedHead(head, self.tensors)

    @cached_property
    def _head(self) -> Graph:
        recipe = self.card.recipe
        weights = {
            name: value
            for name, value in self.tensors.items()
            if name.startswith(("head.", "classifier."))
        }
        key = (asdict(recipe.mrft), asdict(recipe.ocformer))
        requires_float32 = METHODS[recipe.method].requires_float32(recipe)
        runtime = replace(
            self.runtime, float32=self.runtime.float32 or requires_float32, compile=False
        )
        example = np.zeros((1, *self.card.encoding.tile_shape), np.float32)
        return compile_graph(runtime, key, self._load_head, example, weights)

    @cached_property
    def _grad_cam(self) -> Graph:
        encoding = self.card.encoding
        engine: Engine = "onnx" if self.runtime.resolve_engine() == "onnx" else "torch"
        example = np.zeros((1, *encoding.size[::-1], 3), np.uint8)

        def build_module() -> Any:
            from faultline.models.backbone import build_backbone
            from faultline.models.ocformer.network import GradCam
            from faultline.models.torch_export import trace_with_gradients

            vit = build_backbone(encoding.backbone, encoding.views.window)
            module = GradCam(vit, self._load_head())
            return trace_with_gradients(module, example) if engine == "onnx" else module

        weights_sha256 = compute_sha256(serialize_tensors(self.weights))
        key = ("grad_cam", encoding.backbone.sha256, weights_sha256)
        runtime = Runtime(engine, self.runtime.threads, float32=True)
        return compile_graph(runtime, key, build_module, example)

    @property
    def grad_cam_map_settings(self) -> MapSettings:
        return replace(self.card.recipe.maps, context=0)

    def _compute_grad_cam(self, pixels: Pixels) -> Map:
        (attribution,) = self._grad_cam(pixels[None])
        score_map = np.sqrt(compute_anomaly_map(attribution, self.grad_cam_map_settings))
        return np.asarray(score_map / score_map.max(), np.float32)


def load(
    path: str | os.PathLike[str], *, weights: str | None = None, runtime: Runtime | None = None
) -> Inspector:
    """Loads a model directory. `weights` is the backbone's file, if it has moved."""
    directory = filesystem.normalize_uri(path)
    inspector = Inspector(*serialization.read_model(directory, weights), runtime)
    if inspector.runtime.engine == "onnx" or not is_installed("torch"):
        register_exported_graphs(directory)
    return inspector
