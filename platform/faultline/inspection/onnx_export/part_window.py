"""`models.part_window` in the graph: the same pose functions, with grid_sample for its warps."""

import math
from functools import partial

import cv2
import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnxscript import OpBuilder
from torch import Tensor, nn

from faultline.images.pose import (
    THUMBNAIL_SIDE,
    ThumbnailGrid,
    build_thumbnail_grid,
    estimate_pose,
    segment_foreground,
)
from faultline.inspection.onnx_export.filters import measure_filter
from faultline.inspection.onnx_export.networks import inline_model
from faultline.models.encoder import EncoderSpec
from faultline.models.part_window import STRAY_OBJECT_ERROR, PartWindow, compute_foreground
from faultline.models.torch_export import convert_to_onnx
from faultline.models.views import Shape


def add_window_crop(
    op: OpBuilder, frame: ir.Value, encoding: EncoderSpec, window: PartWindow
) -> list[ir.Value]:
    """Returns the window's pixels, then the placement that `add_frame_errors` takes."""
    example = np.zeros((*encoding.size[::-1], 3), np.uint8)
    model = convert_to_onnx(partial(_WindowCrop, encoding, window), example)
    return inline_model(op, "window_crop", model, frame)


def add_frame_errors(
    op: OpBuilder,
    errors: ir.Value,
    placement: list[ir.Value],
    encoding: EncoderSpec,
    window: PartWindow,
) -> ir.Value:
    shapes = encoding.tiles.grid, (2,), (2, 2), (THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    examples = (np.zeros(shape, np.float32) for shape in shapes)
    model = convert_to_onnx(partial(_FrameErrors, encoding, window), *examples)
    return inline_model(op, "frame_errors", model, errors, *placement)[0]


class _AreaResize(nn.Module):
    def __init__(self, source: Shape, target: Shape) -> None:
        super().__init__()
        resize = partial(cv2.resize, dsize=target[::-1], interpolation=cv2.INTER_AREA)
        self.left, self.right = map(torch.from_numpy, measure_filter(resize, source))

    def forward(self, planes: Tensor) -> Tensor:
        return self.left @ planes @ self.right


class _WindowGeometry(nn.Module):
    """Holds, in pose coordinates, the window's corner and extent and half of the frame's size."""

    def __init__(self, encoding: EncoderSpec, window: PartWindow) -> None:
        super().__init__()
        self.corner, self.extent = torch.tensor(window.box[:2]), torch.tensor(window.extent)
        self.half_frame = torch.tensor(encoding.size) / math.sqrt(math.prod(encoding.size)) / 2


class _WindowCrop(_WindowGeometry):
    """`PartWindow.locate_part` and `crop_window`."""

    def __init__(self, encoding: EncoderSpec, window: PartWindow) -> None:
        super().__init__(encoding, window)
        self.motion, self.radius = window.motion, window.radius
        self.make_thumbnail = _AreaResize(encoding.size[::-1], (THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        self.grid = ThumbnailGrid(*map(torch.tensor, build_thumbnail_grid(encoding.size)))
        self.points = self.corner + self.extent * _list_cell_centres(encoding.window_size[::-1])

    def forward(self, frame: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        planes = frame.permute(2, 0, 1).float()
        contrast = segment_foreground(self.make_thumbnail(planes).round().flatten(1), self.grid)
        origin, axes = torch.zeros(2), torch.eye(2)
        if self.motion != "fixed":
            origin, (x, y), _ = estimate_pose(contrast, self.grid, self.radius)
            if self.motion == "rotation":
                axes = torch.stack([y, x, -x, y]).reshape(2, 2)
        positions = (origin + self.points @ axes.T) / self.half_frame
        (pixels,) = F.grid_sample(planes[None], positions[None], "bicubic", "border", False)
        pixels = pixels.clamp(0, 255).round().to(torch.uint8).permute(1, 2, 0)
        return pixels, origin, axes, compute_foreground(contrast, self.grid)


class _FrameErrors(_WindowGeometry):
    """`compute_frame_errors`."""

    def __init__(self, encoding: EncoderSpec, window: PartWindow) -> None:
        super().__init__(encoding, window)
        self.resize_foreground = _AreaResize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), encoding.map_grid)
        self.points = (2 * _list_cell_centres(encoding.map_grid) - 1) * self.half_frame

    def forward(self, errors: Tensor, origin: Tensor, axes: Tensor, foreground: Tensor) -> Tensor:
        positions = 2 * ((self.points - origin) @ axes - self.corner) / self.extent - 1
        planes = torch.stack([errors, torch.ones_like(errors)])
        projected, coverage = F.grid_sample(planes[None], positions[None], align_corners=False)[0]
        stray_errors = STRAY_OBJECT_ERROR * self.resize_foreground(foreground) ** 2
        return projected + (1 - coverage) * (errors.min() + stray_errors)


def _list_cell_centres(shape: Shape) -> Tensor:
    """Returns (rows, columns, 2): each cell's x and y, as fractions of the whole."""
    y, x = ((torch.arange(side) + 0.5) / side for side in shape)
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)
