"""Parses a category, a date and other fields from an archive's paths."""

import re
import string
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

from faultline.errors import ImageError, UsageError

_FIELD_PATTERNS = {
    "date": r"\d{4}[-_.]?\d\d[-_.]?\d\d",
    "year": r"\d{4}",
    "month": r"\d\d?",
    "day": r"\d\d?",
}
_TRAILING_WILDCARDS = ("", "…", "...", "**")


@dataclass(frozen=True)
class PathFields:
    category: str
    day: date | None
    columns: dict[str, str]


class PathPattern:
    """A pattern such as `{line}/{camera}/{date}/…`, matched from the archive's root.

    `category` is a template over its fields. Without one, the category is the field
    `{category}`, or else the first directory.
    """

    def __init__(self, pattern: str, category: str | None = None) -> None:
        self._text = pattern
        segments = pattern.replace("\\", "/").strip("/").split("/")
        while segments and segments[-1] in _TRAILING_WILDCARDS:
            segments.pop()
        try:
            self._segments = [_compile_segment(segment) for segment in segments]
            self.fields = [name for segment in self._segments for name in segment.groupindex]
            if len(set(self.fields)) < len(self.fields):
                raise ValueError("a field occurs twice")
        except (ValueError, re.error) as error:
            raise UsageError(
                f"archive.pattern: {pattern!r} is not a valid pattern ({error})."
            ) from None
        self._category = category or ("{category}" if "category" in self.fields else None)
        try:
            (self._category or "").format_map(dict.fromkeys(self.fields, ""))
        except (KeyError, ValueError, AttributeError, IndexError):
            raise UsageError(
                f"archive.category: {category!r} names a field that is not in archive.pattern."
            ) from None
        # The fields that become result columns of the same name.
        self.columns = [name for name in self.fields if name not in ("category", "day")]
        self.dated = "date" in self.fields or {"year", "month", "day"} <= set(self.fields)

    def parse_path(self, path: str, category: str | None = None) -> PathFields:
        """Parses a path relative to the archive's root. A given `category` overrides its own."""
        names = _split_path(path)
        fields = self._match_segments(names) if len(names) >= len(self._segments) else None
        day = _parse_day(fields) if fields and self.dated else None
        if fields is None or (self.dated and day is None):
            raise ImageError(f"the path does not fit archive.pattern, {self._text}")
        if category is None:
            if self._category is None and len(names) == 1:
                raise ImageError(
                    "the path gives no category: pass --category, or set archive.pattern"
                )
            category = self._category.format_map(fields) if self._category else names[0]
        return PathFields(category, day, {name: fields[name] for name in self.columns})

    def reads_filename(self, path: str) -> bool:
        """Whether the result of `parse_path` depends on the last segment of `path`."""
        return len(_split_path(path)) == len(self._segments)

    def may_contain_dates(self, directory: str, since: date, until: date) -> bool:
        """False if the directory's path puts all its files outside `since` to `until`."""
        fields = self._match_segments(_split_path(directory)) or {}
        if day := _parse_day(fields):
            return since <= day <= until
        if "year" not in fields:
            return True
        prefix = tuple(int(fields[name]) for name in ("year", "month") if name in fields)
        first, last = ((day.year, day.month)[: len(prefix)] for day in (since, until))
        return first <= prefix <= last

    def _match_segments(self, names: list[str]) -> dict[str, str] | None:
        fields: dict[str, str] = {}
        for segment, name in zip(self._segments, names, strict=False):
            if (match := segment.fullmatch(name)) is None:
                return None
            fields |= match.groupdict()
        return fields


def _split_path(path: str) -> list[str]:
    """An object key may contain `//`. Its empty segments are ignored."""
    return list(filter(None, path.split("/")))


def _compile_segment(segment: str) -> re.Pattern[str]:
    parts = []
    for text, name, _, _ in string.Formatter().parse(segment):
        parts.append(".*".join(map(re.escape, text.split("*"))))
        if name is not None:
            parts.append(f"(?P<{name}>{_FIELD_PATTERNS.get(name, '.+?')})")
    return re.compile("".join(parts), re.DOTALL)


def _parse_day(fields: dict[str, str]) -> date | None:
    with suppress(KeyError, ValueError):
        if "date" in fields:
            return date.fromisoformat(re.sub(r"\D", "", fields["date"]))
        return date(int(fields["year"]), int(fields["month"]), int(fields["day"]))
    return None
