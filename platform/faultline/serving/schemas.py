"""The API's query parameters and response bodies, as /openapi.json describes them."""

from datetime import datetime
from typing import Self

from pydantic import BaseModel, Field, field_validator, model_validator

from faultline.inspection.regions import Region
from faultline.inspection.result import Verdict
from faultline.serving.raw_frames import PIXEL_FORMATS, FrameFormat


class Options(BaseModel):
    overlay: bool = Field(False, description="Add the image with its heat map.")
    map: bool = Field(False, description="Add the anomaly map.")
    line: str | None = Field(None, max_length=100, description="Recorded with the result.")
    camera: str | None = Field(
        None, max_length=100, description="Recorded; drift is monitored for each camera."
    )
    serial: str | None = Field(
        None, max_length=100, description="Recorded; images with one serial make one part."
    )
    width: int | None = Field(None, ge=1, description="Of a raw frame, in pixels.")
    height: int | None = Field(None, ge=1, description="Of a raw frame, in pixels.")
    pixel_format: str | None = Field(
        None, description=f"Of a raw frame: {', '.join(PIXEL_FORMATS)}."
    )

    @field_validator("serial")
    @classmethod
    def drop_blank_serial(cls, value: str | None) -> str | None:
        """Images whose code was not read must not be joined into one part."""
        return value if value and value.strip() else None

    @field_validator("pixel_format")
    @classmethod
    def normalize_pixel_format(cls, value: str | None) -> str | None:
        names = {name.lower(): name for name in PIXEL_FORMATS}
        if value is not None and value.lower() not in names:
            raise ValueError(f"must be one of {', '.join(PIXEL_FORMATS)}, got {value!r}")
        return value and names[value.lower()]

    @model_validator(mode="after")
    def require_complete_frame_format(self) -> Self:
        names = ("width", "height", "pixel_format")
        missing = [name for name in names if getattr(self, name) is None]
        if 0 < len(missing) < len(names):
            raise ValueError(f"a raw frame also needs {' and '.join(missing)}")
        return self

    @property
    def frame_format(self) -> FrameFormat | None:
        if self.width and self.height and self.pixel_format:
            return FrameFormat(self.width, self.height, self.pixel_format)
        return None


class Result(BaseModel):
    id: str = Field(description="Of the recorded result.")
    uri: str = Field(description="online:, a unique key, and the upload's file name.")
    category: str = Field(description="The product whose model inspected the image.")
    model_version: int = Field(description="The version of that model.")
    score: float | None = Field(description="1.0 is the reject threshold.")
    verdict: Verdict = Field(description="pass, review, reject or error.")
    defect_type: str | None = Field(
        description="Of the highest-scoring region; null if it resembles no labelled type."
    )
    error: str | None = Field(description="Why the verdict is error.")
    warning: str | None = Field(description="Why a frame was rejected as a whole.")
    regions: list[Region] = Field(description="Boxes in the upright image's pixels, worst first.")
    serial: str | None = Field(description="As given in the query.")
    scored_at: datetime = Field(description="In UTC.")
    overlay: str | None = Field(None, description="A JPEG in base64, if requested.")
    map: str | None = Field(
        None, description="A 16-bit PNG in base64, if requested: the score × 1,000."
    )


class ErrorResponse(BaseModel):
    detail: str = Field(description="The cause.")


class ErrorResult(Result, ErrorResponse):
    """A recorded result whose verdict is error."""


class ProbeResponse(BaseModel):
    status: str


class ModelStatus(BaseModel):
    version: int | None = Field(description="The version that answers; null if none can.")
    error: str | None = Field(description="Why the newest champion or export cannot be loaded.")
