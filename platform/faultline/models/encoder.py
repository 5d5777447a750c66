"""The encoder: from a frame's pixels to its features, and every parameter that affects them."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import batched
from typing import Any, NamedTuple

import cv2
import numpy as np

from faultline.errors import UsageError
from faultline.hashing import hash_values
from faultline.images.decode import DecodedImage, Pixels, Size, Source, decode_image
from faultline.images.exposure import Exposure, measure_exposure
from faultline.images.metadata import ImageMetadata, estimate_value_range
from faultline.images.value_range import Scale, ValueRange
from faultline.models.backbone import Backbone, resolve_backbone
from faultline.models.methods import METHODS
from faultline.models.part_window import (
    PartWindow,
    Placement,
    compute_frame_errors,
    crop_window,
    plan_part_window,
    project_to_window,
)
from faultline.models.runtime import (
    CUDA_BATCH,
    Array,
    Batch,
    Graph,
    Runtime,
    compile_graph,
    to_host,
)
from faultline.models.views import Shape, WindowLayout, plan_views
from faultline.prefetch import prefetch_map
from faultline.recipe import Recipe

CHROMA_CHANNELS = 2
_REVISION = 2  # part of the feature cache's key: increment it when decoding or encoding changes
_DRAFT_MARGIN = 2  # with 1, a JPEG and its decoded pixels differ in score by up to 7%
_MAX_DECODER_THREADS = 8  # more would only wait for the GIL


class EncodedImage(NamedTuple):
    features: Array  # (tiles, rows, columns, channels)
    exposure: Exposure


@dataclass(frozen=True)
class EncoderSpec:
    backbone: Backbone
    layers: tuple[int, ...]  # empty for the class token, which is a 1×1 grid
    tiles: WindowLayout
    views: WindowLayout
    pooling: float
    bits: int  # the bit depth of 16-bit input
    precision: str = "float"  # bf16 and float32 features are interchangeable
    value_range: ValueRange | None = None  # replaces `bits`; None in format 1
    has_chroma: bool = False  # each token's last CHROMA_CHANNELS are its colour
    part_window: PartWindow | None = None  # the tiles cover this window, not the frame
    draft_margin: int = 1  # see decode_image; 1 in format 1

    @classmethod
    def from_recipe(cls, recipe: Recipe, images: Sequence[ImageMetadata]) -> "EncoderSpec":
        """Plans the encoder for a category whose good images are `images`."""
        backbone, settings = resolve_backbone(recipe.backbone), recipe.views
        value_range = (
            ValueRange.from_bits(settings.bits) if settings.bits else estimate_value_range(images)
        )
        bits = value_range.bits or 16
        if get_patch_count := METHODS[recipe.method].get_class_token_patch_count:
            side = round(math.sqrt(get_patch_count(recipe)))
            layout = WindowLayout((side, side), (side, side), (1, 1))
            return cls(
                backbone,
                (),
                layout,
                layout,
                0.0,
                bits,
                value_range=value_range,
                draft_margin=_DRAFT_MARGIN,
            )
        if recipe.backbone.layers[-1] >= backbone.depth:
            raise UsageError(
                f"backbone.layers must be in [0, {backbone.depth - 1}] for {backbone.name}, "
                f"got {list(recipe.backbone.layers)}."
            )
        width, height = np.median([(image.width, image.height) for image in images], 0).tolist()
        part_window = None
        is_slim = recipe.mrft.variant == "slim"
        if is_slim and settings.part_window and not settings.smallest_defect:
            part_window = plan_part_window(images, round(width / height, 2))
        extent = part_window.extent if part_window else (width, height)
        return cls(
            backbone,
            recipe.backbone.layers,
            *plan_views(extent, settings, backbone.patch),
            settings.pooling,
            bits,
            value_range=value_range,
            has_chroma=is_slim,
            part_window=part_window,
            draft_margin=_DRAFT_MARGIN,
        )

    @property
    def key(self) -> str:
        """Equal for specs that give equal features, wherever the weights are stored."""
        return hash_values(
            asdict(replace(self, backbone=replace(self.backbone, weights=None))), _REVISION
        )

    @property
    def scale(self) -> Scale:
        """The scale of 16-bit and floating-point input."""
        return self.value_range or self.bits

    @property
    def map_grid(self) -> Shape:
        """The whole frame's size in tokens."""
        if self.part_window:
            return self.part_window.get_frame_grid(self.tiles.grid)
        return self.tiles.grid

    @property
    def size(self) -> Size:
        """The size to which frames are decoded."""
        return self._to_pixels(self.map_grid)

    @property
    def window_size(self) -> Size:
        """The size of what the tiles cover."""
        return self._to_pixels(self.tiles.grid)

    @property
    def tile_shape(self) -> tuple[int, int, int]:
        """The shape of one tile's features."""
        if not self.layers:
            return 1, 1, self.backbone.width
        channel_count = self.backbone.width * len(self.layers) + CHROMA_CHANNELS * self.has_chroma
        return *self.tiles.window, channel_count

    def decode_image(self, source: Source) -> DecodedImage:
        return decode_image(source, self.size, self.scale, self.draft_margin)

    def iterate_batches[Item, Result](
        self, decode: Callable[[Item], Result], items: Iterable[Item], runtime: Runtime
    ) -> Iterator[Sequence[Result]]:
        """Prefetches `decode` of each item. The batch size is 1 on a CPU, where more is no gain."""
        if runtime.device == "cpu":
            return batched(prefetch_map(decode, items), 1)
        batch_size = max(1, CUDA_BATCH // math.prod(self.tiles.count))
        thread_count = min(runtime.threads or os.cpu_count() or 1, _MAX_DECODER_THREADS)
        return batched(prefetch_map(decode, items, 2 * batch_size, thread_count), batch_size)

    def locate_part(self, frame: Pixels | Callable[[], Pixels]) -> Placement | None:
        """Returns None, without reading `frame`, if there is no part window."""
        if self.part_window is None:
            return None
        return self.part_window.locate_part(frame() if callable(frame) else frame, self.window_size)

    def extract_features(
        self,
        frames: Sequence[Pixels],
        runtime: Runtime,
        placements: Sequence[Placement | None] = (),
    ) -> Batch:
        """Returns (frames, tiles, rows, columns, channels), left on the device.

        `placements` are the results of `locate_part`, if the caller already has them.
        """
        windows = [
            crop_window(frame, placement, self.window_size) if placement else frame
            for frame, placement in zip(
                frames, placements or map(self.locate_part, frames), strict=True
            )
        ]
        tiles = self.tiles.list_windows(self.backbone.patch)
        features = self.get_graph(runtime)(
            np.stack([window[tile] for window in windows for tile in tiles])
        )
        return features.reshape(len(frames), len(tiles), *self.tile_shape)

    def encode_frames(self, frames: Sequence[Pixels], runtime: Runtime) -> list[EncodedImage]:
        if not frames:
            return []
        features = to_host(self.extract_features(frames, runtime))
        return list(map(EncodedImage, features, map(measure_exposure, frames)))

    def stitch_errors(self, errors: Array, placement: Placement | None) -> Array:
        """From (tiles, rows, columns) to one error for each token of `map_grid`."""
        stitched = self.tiles.stitch_windows(errors)
        if placement is None:
            return stitched
        return compute_frame_errors(stitched, placement, self.map_grid, self.backbone.patch)

    def compute_coverage(self, mask: Array, placement: Placement | None) -> Array:
        """From a mask of the frame, at any size, to the covered fraction of each tile's tokens."""
        if not self.layers:
            return np.ones((1, 1, 1), np.float32)
        coverage = cv2.resize(
            mask.astype(np.float32), self.map_grid[::-1], interpolation=cv2.INTER_AREA
        )
        if placement:
            coverage = project_to_window(coverage, placement, self.tiles.grid, self.backbone.patch)
        return np.stack([coverage[tile] for tile in self.tiles.list_windows()])

    def get_graph(self, runtime: Runtime) -> Graph:
        """Returns the graph for one tile. Categories with the same geometry share it."""
        if not self.layers:  # a score that depends on one token changes by up to 6% in bf16
            runtime = replace(runtime, float32=True)
        return _compile_encoder(
            self.backbone, self.layers, self.views, self.pooling, self.has_chroma, runtime
        )

    def _to_pixels(self, grid: Shape) -> Size:
        return grid[1] * self.backbone.patch, grid[0] * self.backbone.patch


def build_encoder_module(
    backbone: Backbone,
    layers: tuple[int, ...],
    views: WindowLayout,
    pooling: float,
    has_chroma: bool,
) -> Any:
    """Returns the torch module from (batch, height, width, 3) pixels to features."""
    from faultline.models.backbone import build_backbone
    from faultline.models.feature_extractors import ClassToken, StitchedViews

    vit = build_backbone(backbone, views.window)
    return StitchedViews(vit, layers, views, pooling, has_chroma) if layers else ClassToken(vit)


@lru_cache(maxsize=8)
def _compile_encoder(
    backbone: Backbone,
    layers: tuple[int, ...],
    views: WindowLayout,
    pooling: float,
    has_chroma: bool,
    runtime: Runtime,
) -> Graph:
    return compile_graph(
        runtime,
        (backbone.name, backbone.sha256, layers, asdict(views), pooling, has_chroma),
        lambda: build_encoder_module(backbone, layers, views, pooling, has_chroma),
        np.zeros((1, *(side * backbone.patch for side in views.grid), 3), np.uint8),
    )
