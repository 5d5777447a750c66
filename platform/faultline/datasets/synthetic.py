"""Generates the demo data: three synthetic products, with and without defects."""

import zlib
from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import NDArray

from faultline import filesystem
from faultline.images.decode import Pixels, to_jpeg, to_png
from faultline.images.masks import Mask
from faultline.images.synthetic_defects import DEFECT_TYPES, paint_defect

_Canvas = NDArray[np.float32]
_Drawing = tuple[_Canvas, Mask]  # the image, and the part's mask


def _generate_noise(
    rng: np.random.Generator, shape: tuple[int, ...], across: float, down: float
) -> _Canvas:
    grain = cv2.GaussianBlur(
        rng.standard_normal(shape[:2], np.float32), (0, 0), across, sigmaY=down
    )
    return np.asarray(grain / grain.std(), np.float32)[..., None]


def _draw_washer(rng: np.random.Generator) -> _Drawing:
    y, x = np.mgrid[:448, :448] - (224 + rng.normal(0, 3, (2, 1, 1)))
    radius, angle = np.hypot(x, y), np.arctan2(y, x)
    turning = np.interp(radius, np.arange(400), rng.normal(0, 5, 400))
    sheen = 26 * np.cos(2 * angle + rng.normal(0.8, 0.15))
    bevel = 60 * np.cos(angle + 2.3) * ((abs(radius - 176) < 5) * 1.0 - (abs(radius - 74) < 4))
    steel = (165 + turning + sheen + bevel)[..., None] * (0.97, 1.0, 1.04)
    belt = (44, 52, 50) + 3 * _generate_noise(rng, radius.shape, 1, 1)
    cover = np.clip(np.minimum(180 - radius, radius - 70), 0, 1)[..., None]
    return (steel * cover + belt * (1 - cover)).astype(np.float32), (radius > 90) & (radius < 160)


def _draw_board(rng: np.random.Generator) -> _Drawing:
    image = np.full((384, 512, 3), (205, 205, 200), np.uint8)
    cv2.rectangle(image, (30, 30), (482, 354), (22, 98, 62), -1)
    for pin in range(8):
        y = 122 + pin * 20
        for side in (-1, 1):
            fan = 66 + pin * 36
            track = np.array(
                [(256 + side * dx, at) for dx, at in ((60, y), (105, y), (145, fan), (185, fan))]
            )
            cv2.polylines(image, [track], False, (52, 146, 88), 4, cv2.LINE_AA)
            cv2.circle(image, (256 + side * 190, fan), 9, (212, 176, 84), -1, cv2.LINE_AA)
            cv2.circle(image, (256 + side * 190, fan), 4, (25, 25, 25), -1, cv2.LINE_AA)
            tin = int(rng.normal(205, 8))
            cv2.rectangle(image, (256 + side * 48, y - 4), (256 + side * 74, y + 4), (tin,) * 3, -1)
    cv2.rectangle(image, (204, 106), (308, 278), (34, 34, 38), -1)
    cv2.putText(
        image, "DEMO", (222, 198), cv2.FONT_HERSHEY_SIMPLEX, 0.8, (170,) * 3, 1, cv2.LINE_AA
    )
    for x in (196, 244, 292):
        for row in (62, 312):
            left, top = x + int(rng.integers(-1, 2)), row + int(rng.integers(-1, 2))
            cv2.rectangle(image, (left - 5, top), (left + 29, top + 13), (200, 200, 205), -1)
            cv2.rectangle(image, (left + 2, top), (left + 22, top + 13), (150, 112, 70), -1)
    pose = cv2.getRotationMatrix2D((256, 192), rng.normal(0, 0.6), 1.0)
    pose[:, 2] = pose[:, 2] + rng.normal(0, 2, 2)
    placed = cv2.warpAffine(image, pose, (512, 384), borderMode=cv2.BORDER_REPLICATE)
    part = np.zeros((384, 512), bool)
    part[70:314, 70:442] = True
    return placed + 1.5 * _generate_noise(rng, part.shape, 2, 2), part


def _draw_fabric(rng: np.random.Generator) -> _Drawing:
    y, x = np.mgrid[:448, :448] + rng.uniform(0, 16, (2, 1, 1))
    x, y = (axis + 0.8 * _generate_noise(rng, (448, 448), 14, 14)[..., 0] for axis in (x, y))
    warp_on_top = (x // 8 + y // 8) % 4 < 2
    thread = np.where(warp_on_top, abs(np.sin(np.pi * x / 8)), abs(np.sin(np.pi * y / 8)))[
        ..., None
    ]
    colour = np.where(warp_on_top[..., None], (88, 116, 168), (150, 162, 184))
    cloth = colour * (0.6 + 0.4 * thread) + 4 * _generate_noise(rng, x.shape, 0.7, 7)
    part = np.zeros(x.shape, bool)
    part[40:-40, 40:-40] = True
    return cloth.astype(np.float32), part


PRODUCTS: dict[str, Callable[[np.random.Generator], _Drawing]] = {
    "demo-board": _draw_board,
    "demo-fabric": _draw_fabric,
    "demo-washer": _draw_washer,
}


def draw_part(product: str, seed: str, defect: str | None = None) -> tuple[Pixels, Mask]:
    """Returns an image of a synthetic part, and the mask of its defect."""
    rng = np.random.default_rng(zlib.crc32(f"{product}/{seed}".encode()))
    canvas, part = PRODUCTS[product](rng)
    lit = canvas * rng.normal(1, 0.03) + 2 * rng.standard_normal(canvas.shape, np.float32)
    pixels = lit.clip(0, 255).astype(np.uint8)
    if defect is None:
        return pixels, np.zeros(part.shape, bool)
    return paint_defect(pixels, rng, defect, rng.uniform(0.025, 0.05), part)


def generate_demo_dataset(root: str, good_count: int = 110) -> None:
    """Writes the MVTec AD layout with labelled defects. SYNTHETIC.txt marks it as complete."""
    if filesystem.stat_file(f"{root}/SYNTHETIC.txt"):
        return
    subsets = [
        ("train", None, good_count),
        ("test", None, 8),
        *((split, defect_type, 3) for split in ("train", "test") for defect_type in DEFECT_TYPES),
    ]
    for product in PRODUCTS:
        for split, defect_type, count in subsets:
            directory = f"{split}/{defect_type or 'good'}"
            for index in range(count):
                pixels, mask = draw_part(product, f"{directory}/{index}", defect_type)
                stem = f"{split}-{index:03}"
                uri = f"{root}/{product}/{directory}/{stem}.jpg"
                filesystem.write_bytes(uri, to_jpeg(pixels), durable=False)
                if defect_type:
                    uri = f"{root}/{product}/ground_truth/{defect_type}/{stem}_mask.png"
                    filesystem.write_bytes(uri, to_png(mask), durable=False)
    filesystem.write_bytes(
        f"{root}/SYNTHETIC.txt", b"Faultline drew these images. They show no real product.\n"
    )


def generate_demo_archive(root: str, days: list[str], images_per_day: int = 8) -> None:
    """Writes {category}/{camera}/{date}/*.jpg, with about one defect in eight images."""
    for product in PRODUCTS:
        for day in days:
            for index in range(images_per_day):
                quotient, remainder = divmod(zlib.crc32(f"{product}{day}{index}".encode()), 8)
                defect_type = None if remainder else DEFECT_TYPES[quotient % len(DEFECT_TYPES)]
                uri = f"{root}/{product}/camera-1/{day}/{index:03}.jpg"
                if not filesystem.stat_file(uri):
                    pixels, _ = draw_part(product, f"{day}/{index}", defect_type)
                    filesystem.write_bytes(uri, to_jpeg(pixels), durable=False)
