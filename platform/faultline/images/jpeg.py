"""A JPEG reader that raises on corrupt entropy-coded data.

libjpeg only warns about such data and invents the missing pixels, and Pillow drops the warning.
"""

import io
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL.JpegImagePlugin import JpegImageFile

from faultline.errors import ImageError

JPEG_SIGNATURE = b"\xff\xd8\xff"

_SEQUENTIAL_FRAME_MARKERS = (0xC0, 0xC1)
_PROGRESSIVE_FRAME_MARKER = 0xC2
_HUFFMAN_TABLE_MARKER = 0xC4
_END_OF_IMAGE_MARKER = 0xD9
_START_OF_SCAN_MARKER = 0xDA
_FIRST_RESTART_MARKER = 0xD0
# libjpeg fills its bit buffer past the last block. One-bits complete the fewest missing blocks.
_READ_AHEAD = b"\xff\x00" * 10
_MAX_UNUSED_BYTES = 64  # some cameras leave a few bytes between the last block and the end marker
_ZERO_RUN = bytes(128)


class _Segment(NamedTuple):
    marker: int
    payload: bytes
    scan_start: int  # offsets of the entropy-coded data that follows the payload
    scan_end: int


class StrictJpegImage(JpegImageFile):
    """Decodes as Pillow does, in one pass.

    The decoder never receives the end marker, so it fails if the scan is too short. It receives the
    scan's last bytes as a separate chunk, which it does not request if the scan is too long.
    """

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._data = data
        self._chunks: list[bytes] | None = None

    def load_read(self, read_bytes: int) -> bytes:
        if self._chunks is None:
            self._chunks = _split_into_chunks(self._data)
        return self._chunks.pop(0) if self._chunks else b""

    def load_end(self) -> None:
        if self._chunks:
            raise _make_error("the scan has more data than its blocks use")


def _split_into_chunks(data: bytes) -> list[bytes]:
    segments = list(_iterate_segments(data))
    markers = {segment.marker for segment in segments}
    scans = [segment for segment in segments if segment.marker == _START_OF_SCAN_MARKER]
    if _PROGRESSIVE_FRAME_MARKER in markers:
        _check_progression(scans)
    if len(scans) != 1 or markers.isdisjoint(_SEQUENTIAL_FRAME_MARKERS):
        return [data]  # these decoders need the end marker before they return any row

    start, end = scans[0].scan_start, scans[0].scan_end
    unpadded_end = end
    if data[end - 1] in b"\x00\xff":
        unpadded_end = start + len(data[start:end].rstrip(b"\x00\xff"))
    if not _can_encode_zero_runs(segments):
        if data.find(_ZERO_RUN, start, unpadded_end) >= 0:
            raise _make_error("a part of the scan is filled with zeros")
        end = min(end, unpadded_end + len(_READ_AHEAD))
    boundary = max(start, unpadded_end - _MAX_UNUSED_BYTES)
    return [data[:boundary], data[boundary:end] + _READ_AHEAD]


def _iterate_segments(data: bytes) -> Iterator[_Segment]:
    """Yields the segments of the first image, and checks the order of its restart markers."""
    values = np.frombuffer(data, np.uint8)
    offsets = np.flatnonzero(values[:-1] == 0xFF)
    codes = values[offsets + 1]
    is_restart = codes & 0xF8 == _FIRST_RESTART_MARKER
    restart_offsets = offsets[is_restart]
    marker_offsets = offsets[(codes != 0) & (codes != 0xFF) & ~is_restart]

    def find_marker(start: int) -> int:
        index = marker_offsets.searchsorted(start)
        if index == len(marker_offsets):
            raise _make_error("it has no end marker")
        return int(marker_offsets[index])

    offset = find_marker(2)
    while (marker := data[offset + 1]) != _END_OF_IMAGE_MARKER:
        payload_end = offset + 2 + int.from_bytes(data[offset + 2 : offset + 4])
        next_offset = find_marker(payload_end)
        if marker == _START_OF_SCAN_MARKER and len(restart_offsets):
            first, last = restart_offsets.searchsorted([payload_end, next_offset])
            numbers = values[restart_offsets[first:last] + 1] - _FIRST_RESTART_MARKER
            if (numbers != np.arange(len(numbers)) % 8).any():
                raise _make_error("its restart markers are out of sequence")
        yield _Segment(marker, data[offset + 4 : payload_end], payload_end, next_offset)
        offset = next_offset


def _check_progression(scans: list[_Segment]) -> None:
    """Raises unless each component's coefficients all reach their last refinement."""
    missing: dict[int, set[int]] = {}
    for scan in scans:
        first, last, approximation = scan.payload[-3:]
        for component in scan.payload[1:-3:2]:
            coefficients = missing.setdefault(component, set(range(64)))
            if approximation & 0x0F == 0:
                coefficients.difference_update(range(first, last + 1))
    if any(missing.values()):
        raise _make_error("its last progressive scans are missing")


def _can_encode_zero_runs(segments: list[_Segment]) -> bool:
    """Whether an AC table gives end-of-block the all-zero code, so that flat areas are zeros."""
    for segment in segments:
        tables = segment.payload if segment.marker == _HUFFMAN_TABLE_MARKER else b""
        while len(tables) > 17:  # class and index, 16 code counts, then the symbols
            if tables[0] >> 4 == 1 and tables[17] == 0:
                return True
            tables = tables[17 + sum(tables[1:17]) :]
    return False


def _make_error(reason: str) -> ImageError:
    return ImageError(f"the JPEG is damaged or cut short: {reason}")
