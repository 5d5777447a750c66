"""The brightness, contrast and sharpness of a frame."""

from dataclasses import dataclass

import cv2

from faultline.images.decode import Pixels


@dataclass(frozen=True)
class Exposure:
    brightness: float  # mean grey level, 0 to 1
    contrast: float  # standard deviation of the grey levels, 0 to 1
    sharpness: float  # standard deviation of the Laplacian, relative to that of the grey levels


def measure_exposure(pixels: Pixels) -> Exposure:
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    mean, deviation = (float(value[0, 0]) for value in cv2.meanStdDev(grey))
    laplacian_deviation = float(cv2.meanStdDev(cv2.Laplacian(grey, cv2.CV_16S))[1][0, 0])
    return Exposure(mean / 255, deviation / 255, laplacian_deviation / max(deviation, 1.0))
