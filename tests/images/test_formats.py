"""Each file format and layout decodes to the reference pixels, or is an error."""

import io
import os
import subprocess
import sys

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from faultline.errors import ImageError, TooLargeError
from faultline.images.decode import decode_image, to_png
from faultline.images.metadata import read_metadata
from faultline.images.value_range import ValueRange
from tests.helpers import make_image, write_file

RGB = np.ascontiguousarray(make_image("board")[64:192, 96:256])
GREY = np.ascontiguousarray(RGB[..., 1])


def encode_tiff(values, **options):
    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


def encode_jpeg(pixels=RGB, **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", **{"quality": 90} | options)
    return buffer.getvalue()


def widen_values(values, bits):
    return values if bits == 8 else np.rint(values / 255 * (2**bits - 1)).astype(np.uint16)


def compute_max_difference(data, expected, scale=None):
    pixels = decode_image(data, scale=scale).pixels
    return np.abs(pixels.astype(int) - decode_image(expected).pixels).max()


@given(
    bits=st.sampled_from([8, 12, 16]),
    is_planar=st.booleans(),
    has_alpha=st.booleans(),
    byteorder=st.sampled_from("<>"),
    compression=st.sampled_from([None, "lzw", "zlib", "packbits", "zstd", "lzma"]),
    tile=st.sampled_from([None, (48, 48)]),
    bigtiff=st.booleans(),
)
def test_every_rgb_tiff_layout_gives_the_reference_pixels(bits, is_planar, has_alpha, **options):
    values = widen_values(np.dstack([RGB, GREY * 0 + 255]) if has_alpha else RGB, bits)
    data = encode_tiff(
        np.moveaxis(values, 2, 0) if is_planar else values,
        photometric="rgb",
        planarconfig="separate" if is_planar else "contig",
        predictor=options["compression"] in ("lzw", "zlib"),
        **options,
    )
    assert compute_max_difference(data, RGB, bits) == 0


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize(
    ("photometric", "samples", "expected", "tolerance"),
    [
        ("minisblack", GREY, GREY, 0),
        ("miniswhite", 255 - GREY, GREY, 0),
        ("separated", np.dstack([255 - RGB, GREY * 0]), RGB, 0),
        ("ycbcr", np.asarray(Image.fromarray(RGB).convert("YCbCr")), RGB, 3),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tiff_photometric_interpretations_give_the_reference_pixels(
    photometric, samples, expected, tolerance, bits
):
    data = encode_tiff(widen_values(samples, bits), photometric=photometric)
    assert compute_max_difference(data, expected, bits) <= tolerance


def test_palette_bilevel_packed_lab_and_jpeg_tiffs_give_the_reference_pixels():
    palette = np.random.default_rng(0).integers(0, 256, (256, 3), np.uint8)
    indexed = encode_tiff(GREY, photometric="palette", colormap=widen_values(palette.T, 16))
    assert compute_max_difference(indexed, palette[GREY]) == 0
    bilevel = encode_tiff(GREY > 99, photometric="miniswhite")
    assert compute_max_difference(bilevel, GREY <= 99) == 0
    assert compute_max_difference(encode_tiff(GREY // 17, bitspersample=4), GREY // 17 * 17) == 0
    packed = encode_tiff(widen_values(GREY, 12), bitspersample=12)
    assert compute_max_difference(packed, GREY, 12) == 0
    Image.fromarray(RGB).convert("LAB").save(lab := io.BytesIO(), "TIFF")
    for data in (lab.getvalue(), encode_tiff(RGB, compression="jpeg")):
        assert np.abs(decode_image(data).pixels.astype(int) - RGB).mean() < 3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_orientation_matches_pillow(orientation):
    tags = [(274, "H", 1, orientation, True)]
    expected = np.asarray(Image.open(io.BytesIO(encode_tiff(RGB, extratags=tags))))
    data = encode_tiff(widen_values(RGB, 16), extratags=tags)
    assert compute_max_difference(data, expected, 16) == 0


@pytest.mark.parametrize("is_thumbnail_first", [False, True])
def test_reduced_tiff_pages_are_ignored(is_thumbnail_first):
    pages = [(RGB, 0), (RGB[::2, ::2], 1), (RGB[::4, ::4], 1)]
    with tifffile.TiffWriter(buffer := io.BytesIO()) as writer:
        for values, subfile_type in reversed(pages) if is_thumbnail_first else pages:
            writer.write(values, subfiletype=subfile_type)
    assert compute_max_difference(buffer.getvalue(), RGB) == 0


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (encode_tiff(np.stack([GREY, GREY]), photometric="minisblack"), "multi-page"),
        (encode_tiff(RGB)[:9000], "cut short"),
        (encode_tiff(RGB, compression="lzw", tile=(32, 32))[:9000], "cut short"),
        (b"II*\x00\xff\xff\x00\x00", "cut short"),
        (encode_tiff(GREY, photometric="cfa"), "Bayer"),
        (to_png(RGB)[:9000] + bytes(60_000), "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_or_damaged_file_is_refused_by_name(data, expected_message):
    with pytest.raises(ImageError, match=expected_message):
        decode_image(data)


def test_oversized_tiff_is_refused_from_its_header():
    with tifffile.TiffFile(buffer := io.BytesIO(encode_tiff(GREY))) as file:
        for name in ("ImageWidth", "ImageLength"):
            file.pages[0].tags[name].overwrite(60_000)
    with pytest.raises(TooLargeError, match="60000×60000"):
        decode_image(buffer.getvalue())


@pytest.mark.parametrize("max_value", [4095, 65535])
@pytest.mark.parametrize(("magic", "pixels"), [("P6", RGB), ("P5", GREY)], ids=["ppm", "pgm"])
def test_deep_ppm_decodes_as_the_same_data_in_a_png(magic, pixels, max_value):
    values = widen_values(pixels, 12)
    data = f"{magic}\n# camera 1\n160 128\n{max_value}\n".encode() + values.astype(">u2").tobytes()
    assert compute_max_difference(data, pixels, ValueRange.from_bits(12)) == 0
    assert read_metadata(data).high == read_metadata(values).high
    with pytest.raises(ImageError, match="cut short"):
        decode_image(data[:9000])


JPEG_OPTIONS = st.fixed_dictionaries(
    {
        "quality": st.integers(30, 100),
        "optimize": st.booleans(),
        "subsampling": st.sampled_from([0, 2]),
        "restart_marker_rows": st.sampled_from([0, 1]),
    }
)
PARTLY_FLAT = np.vstack([RGB, np.zeros((640, 160, 3), np.uint8)])


@given(
    pixels=st.sampled_from([RGB, GREY, PARTLY_FLAT, PARTLY_FLAT[::-1], RGB[:1, :1]]),
    options=JPEG_OPTIONS,
    progressive=st.booleans(),
    padding=st.sampled_from([b"", b"\x01\x02", bytes(500), b"\xff" * 500]),
    trailer=st.sampled_from([b"", bytes(500), encode_jpeg(GREY)]),
)
def test_valid_jpeg_decodes_as_in_pillow(pixels, options, progressive, padding, trailer):
    data = encode_jpeg(pixels, progressive=progressive, **options)
    expected = np.asarray(Image.open(io.BytesIO(data)))
    assert compute_max_difference(data[:-2] + padding + data[-2:] + trailer, expected) == 0


@given(options=JPEG_OPTIONS, fraction=st.floats(0.4, 0.9), size=st.sampled_from([None, (20, 16)]))
def test_incomplete_jpeg_is_an_error(options, fraction, size):
    data = encode_jpeg(**options)
    kept = data[: int(len(data) * fraction)]
    for damaged in (kept, kept + b"\xff\xd9", kept.ljust(len(data), b"\x00")):
        with pytest.raises(ImageError, match="damaged or cut short"):
            decode_image(damaged, size)


def test_jpeg_with_a_damaged_middle_is_an_error():
    data, with_restarts = encode_jpeg(), encode_jpeg(restart_marker_rows=1)
    progressive = encode_jpeg(progressive=True)
    for damaged in (
        data[:2000] + bytes(512) + data[2512:],
        data[:2000] + data[2512:],
        data[:2512] + data[2000:],
        data[:2000].ljust(len(data) - 2, b"\x00") + data[-2:],
        with_restarts[:2000] + with_restarts[3500:],
        progressive[: len(progressive) // 2] + b"\xff\xd9",
        progressive[:-500] + bytes(500),
    ):
        with pytest.raises(ImageError, match="damaged or cut short"):
            decode_image(damaged)


def test_only_compressed_tiffs_need_imagecodecs(tmp_path):
    deep_png = cv2.imencode(".png", widen_values(RGB, 16))[1].tobytes()
    files = (encode_jpeg(), to_png(RGB), deep_png, encode_tiff(RGB))
    paths = [write_file(tmp_path / str(index), data) for index, data in enumerate(files)]
    paths.append(write_file(tmp_path / "lzw", encode_tiff(RGB, compression="lzw")))
    script = f"""
import sys
sys.modules["imagecodecs"] = None
from faultline.images.metadata import read_metadata
for path in {paths}:
    print(read_metadata(path).error)
"""
    *errors, lzw_error = subprocess.check_output(
        [sys.executable, "-c", script], text=True
    ).splitlines()
    assert errors == ["None"] * len(files)
    assert "pip install imagecodecs" in lzw_error


def test_unreadable_path_is_an_image_error(tmp_path):
    os.symlink(tmp_path / "loop.png", tmp_path / "loop.png")
    for path in (tmp_path, tmp_path / "loop.png"):
        assert f"Cannot read {path}" in read_metadata(path).error
        with pytest.raises(ImageError, match="Cannot read"):
            decode_image(path)
