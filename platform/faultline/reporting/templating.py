"""Renders HTML from Jinja templates. Every value is escaped."""

import base64
import math
from datetime import datetime
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined, pass_context
from jinja2.runtime import Context

from faultline import filesystem
from faultline.evaluation.drift import ALARMS

_PACKAGE_DIRECTORY = Path(__file__).parent


def create_environment(*template_directories: Path) -> Environment:
    """Loads from `template_directories`, then from the shared macros, style sheet and logo."""
    shared_directories = [_PACKAGE_DIRECTORY / "templates", _PACKAGE_DIRECTORY / "static"]
    environment = Environment(
        loader=FileSystemLoader([*template_directories, *shared_directories]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    environment.globals["ALARMS"] = ALARMS
    environment.filters |= {
        "count": "{:,}".format,
        "count_of": _format_count_with_noun,
        "local_time": _format_local_time,
        "percent_of": _format_percent,
        "redact": filesystem.redact_credentials,
        "score": format_score,
    }
    return environment


def format_score(score: float) -> str:
    """Rounds down, so that a score below the reject threshold never reads 1.00."""
    return f"{math.floor(score * 100 + 1e-9) / 100:.{2 if score < 100 else 0}f}"


def to_data_uri(data: bytes, kind: str = "jpeg") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _format_count_with_noun(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_percent(count: int, total: int) -> str:
    return f"{count / total:.1%}" if total else "–"


@pass_context
def _format_local_time(context: Context, time: datetime, pattern: str = "%d %b %Y %H:%M") -> str:
    """In the template's `timezone`."""
    return time.astimezone(context["timezone"]).strftime(pattern)
