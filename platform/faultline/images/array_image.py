"""A Pillow image over uncompressed colour pixels, which is reduced without a full-size copy.

Pillow stores 4 bytes for each pixel, so that copy would take 600 MB at the pixel limit.
"""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

_STRIP_ROWS = 32  # of the reduced image


class ArrayImage(Image.Image):
    def __init__(self, values: NDArray[np.uint8], raw_mode: str = "RGB") -> None:
        """`values` is (height, width, channels), and `raw_mode` names its channels."""
        super().__init__()
        self._mode, self._size = "RGB", (values.shape[1], values.shape[0])
        self._values, self._raw_mode, self._is_loaded = values, raw_mode, False

    @classmethod
    def from_bmp(cls, header: ImageFile.ImageFile, data: bytes) -> Self | None:
        """Returns None unless the file holds 8-bit colour samples."""
        _, _, offset, arguments = header.tile[0]
        if not isinstance(arguments, tuple) or arguments[0] not in ("BGR", "BGRX"):
            return None
        raw_mode, row_stride, row_step = arguments
        shape, strides = (*header.size[::-1], len(raw_mode)), (row_stride, len(raw_mode), 1)
        return cls(np.ndarray(shape, np.uint8, data, offset, strides)[::row_step], raw_mode)

    def load(self) -> Any:
        if not self._is_loaded:
            self.im, self._is_loaded = self._convert_rows(slice(None)).im, True
        return super().load()

    def reduce(self, factor: Any, box: Any = None) -> Image.Image:
        assert box is None
        step = _STRIP_ROWS * factor
        strips = (self._convert_rows(slice(y, y + step)) for y in range(0, self.height, step))
        return Image.fromarray(np.concatenate([np.asarray(s.reduce(factor)) for s in strips]))

    def _convert_rows(self, rows: slice) -> Image.Image:
        values = np.ascontiguousarray(self._values[rows])
        return Image.frombytes("RGB", (self.width, len(values)), values, "raw", self._raw_mode)
