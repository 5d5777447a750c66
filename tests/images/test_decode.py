"""Camera files, decoded and scored by an inspector."""

import io
import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

import faultline
from faultline.errors import ImageError
from faultline.images.decode import decode_image, to_png
from faultline.images.limits import MAX_BYTES
from tests.helpers import SMALL_RECIPE, make_image, make_jpeg

DEFECTIVE = make_image("washer", "x", "foreign body")


def encode_image(image, image_format, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def encode_16_bit(pixels, bits, suffix=".png"):
    values = np.rint(pixels / 255 * (2**bits - 1)).astype(np.uint16)
    return cv2.imencode(suffix, values[..., ::-1] if values.ndim == 3 else values)[1].tobytes()


def make_oversized_png(width, height):
    """Rerotation_count a small PNG whose header states this size."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    data = to_png(DEFECTIVE)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [
        ("L", "PNG"),
        ("LA", "PNG"),
        ("RGBA", "PNG"),
        ("P", "PNG"),
        ("1", "PNG"),
        ("CMYK", "TIFF"),
        ("RGB", "BMP"),
        ("RGB", "TIFF"),
        ("RGB", "WEBP"),
        ("L", "PPM"),
    ],
)
def test_any_mode_and_format_scores_as_the_same_image_in_rgb(washer, mode, image_format):
    image = Image.fromarray(DEFECTIVE).convert(mode)
    assert washer.inspect(encode_image(image, image_format, lossless=True)) == washer.inspect(
        np.asarray(image.convert("RGB"))
    )


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_reduced_jpeg_decoding_matches_full_decoding(mode):
    data = encode_image(Image.fromarray(DEFECTIVE).convert(mode), "JPEG", quality=95)
    full_size = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    assert (
        np.abs(
            decode_image(data, (100, 100)).pixels.astype(int)
            - decode_image(full_size, (100, 100)).pixels
        ).mean()
        < 0.7
    )


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("tag", "rotation_count"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_applied(image_format, tag, rotation_count):
    upright, exif = make_image("board"), Image.Exif()
    exif[0x0112] = tag
    data = encode_image(
        np.rot90(upright, rotation_count),
        image_format,
        exif=exif,
        **({} if image_format == "TIFF" else {"quality": 95}),
    )
    for size in (None, (128, 96)):
        decoded = decode_image(data, size)
        assert decoded.size == (512, 384)
        assert np.abs(decoded.pixels.astype(int) - decode_image(upright, size).pixels).mean() < 4


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize("bits", [10, 12, 16])
@pytest.mark.parametrize("pixels", [DEFECTIVE, DEFECTIVE[..., 0]], ids=["colour", "grey"])
def test_16_bit_file_decodes_to_the_8_bit_pixels(pixels, bits, suffix):
    assert np.array_equal(
        decode_image(encode_16_bit(pixels, bits, suffix), scale=bits).pixels,
        decode_image(pixels).pixels,
    )


def test_the_scale_is_fixed_at_training(washer):
    inspector = faultline.fit(
        [encode_16_bit(make_image(seed=n), 12) for n in range(3)], **SMALL_RECIPE
    )
    assert inspector.card.encoding.bits == 12
    assert (
        inspector.decode_image(encode_16_bit(DEFECTIVE // 4, 12)).pixels.max() < 70
    )  # a dim image stays dim
    assert (
        inspector.inspect(encode_16_bit(DEFECTIVE, 16))
        == inspector.inspect(encode_16_bit(DEFECTIVE, 12))
        == inspector.inspect(DEFECTIVE)
    )
    assert washer.inspect(encode_16_bit(DEFECTIVE, 16)) == washer.inspect(DEFECTIVE)
    assert "another scale" in washer.inspect(encode_16_bit(DEFECTIVE, 12)).error
    with pytest.raises(ImageError, match="another scale"):
        decode_image(encode_16_bit(DEFECTIVE, 10), scale=16)


def test_thermal_range_is_stored_with_the_model(tmp_path):
    def encode_thermal(pixels):
        return to_png(29_500 + 2 * pixels[..., 1].astype(np.uint16))

    frames = [encode_thermal(make_image(seed=n)) for n in range(6)]
    faultline.fit(frames, **SMALL_RECIPE).save(tmp_path)
    inspector, defective = faultline.load(tmp_path), encode_thermal(DEFECTIVE)
    assert np.ptp(inspector.decode_image(defective).pixels) > 150
    assert inspector.inspect(defective).verdict == "reject"
    assert "another scale" in inspector.inspect(encode_16_bit(DEFECTIVE, 12)).error


def test_monochrome_frame_for_a_colour_model_has_a_warning(washer):
    inspection = washer.inspect(DEFECTIVE[..., 1])
    assert inspection.verdict == "reject" and "monochrome" in inspection.warning


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (b"", "empty"),
        (b"just text", "not an image"),
        (make_jpeg()[:4000], "cut short"),
        (to_png(DEFECTIVE)[:9000], "cut short"),
        (encode_16_bit(DEFECTIVE, 16)[:9000], "cut short"),
        (encode_image(DEFECTIVE, "BMP")[:9000], "cut short"),
        (
            encode_image(
                DEFECTIVE, "TIFF", save_all=True, append_images=[Image.fromarray(DEFECTIVE)]
            ),
            "multi-page TIFF",
        ),
        (encode_image(DEFECTIVE[..., 0].astype(np.float32), "TIFF"), "floating-point"),
        (make_oversized_png(13_000, 13_000), "limit of 150,000,000 pixels"),
        (make_oversized_png(60_000, 60_000), "limit of 150,000,000 pixels"),
        (DEFECTIVE[:200], "448×200, another shape than the 448×448"),
        (np.full((448, 448), np.nan), "from 0 to 1"),
        (DEFECTIVE.transpose(2, 0, 1), "(height, width, channels)"),
        (".", "Cannot read"),
        ("no such file.png", "there is no file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unscorable_input_is_an_error_with_a_reason(washer, data, expected_message):
    inspection = washer.inspect(data)
    assert (inspection.verdict, inspection.score) == ("error", None)
    assert expected_message in inspection.error


def test_oversized_input_is_refused_unread_under_a_memory_cap(tmp_path):
    (tmp_path / "wide.png").write_bytes(make_oversized_png(13_000, 13_000))
    with (tmp_path / "long.png").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    script = f"""
import resource, psutil
from faultline.images.metadata import read_metadata
read_metadata("{tmp_path}/absent.png")
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 100 * 2**20,) * 2)
print(read_metadata("{tmp_path}/wide.png").error, read_metadata("{tmp_path}/long.png").error)
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True).count("the limit of")
        == 2
    )


@pytest.mark.parametrize("level", [0, 9, 128, 255])
def test_a_blank_frame_is_rejected_with_a_finite_score(washer, level):
    inspection = washer.inspect(np.full((448, 448, 3), level, np.uint8))
    assert inspection.verdict == "reject" and np.isfinite(inspection.score) and inspection.regions
    assert "blank" in inspection.warning
