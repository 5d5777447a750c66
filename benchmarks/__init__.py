"""Benchmarks. They import OpenVINO and timm directly, so telemetry is disabled here."""

from faultline.telemetry import disable_telemetry

disable_telemetry()
