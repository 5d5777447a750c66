"""An archive of images: what its paths mean, and a parallel listing of its files."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from itertools import islice

from faultline import filesystem
from faultline.datasets.path_pattern import PathFields, PathPattern
from faultline.datasets.samples import is_image, is_visible
from faultline.errors import ImageError, NotFoundError, StorageError
from faultline.filesystem import FileInfo
from faultline.storage.results import escape_non_utf8

_PAGE_SIZE = 1000  # directory entries, as in one S3 response
_LOCAL_THREADS, _REMOTE_THREADS = 4, 10  # s3fs keeps 10 connections


@dataclass(frozen=True)
class Archive:
    source: str  # a file or a directory
    results: str
    pattern: PathPattern
    category: str | None = None
    since: date | None = None
    until: date | None = None

    def get_relative_path(self, uri: str) -> str:
        return uri.rpartition("/")[2] if uri == self.source else uri[len(self.source) :].lstrip("/")

    def parse_path(self, uri: str) -> PathFields | ImageError:
        """The path's fields, or the error that the file's row gets."""
        try:
            return self.pattern.parse_path(
                escape_non_utf8(self.get_relative_path(uri)), self.category
            )
        except ImageError as error:
            # A single file has no path below the source for the pattern to match.
            is_exempt = uri == self.source and self.category
            return PathFields(self.category or "", None, {}) if is_exempt else error


def get_capture_time(file: FileInfo, fields: PathFields | ImageError) -> datetime:
    """The file's modification time, on the day that its path gives."""
    modified = datetime.fromtimestamp(file.modified, UTC)
    if isinstance(fields, PathFields) and fields.day:
        return datetime.combine(fields.day, modified.timetz())
    return modified


@dataclass
class ArchiveListing:
    """Iterates once over the images from `archive.since` to `archive.until`, and counts."""

    archive: Archive
    non_image_count: int = 0
    has_excluded_days: bool = False
    unreadable_directories: dict[str, str] = field(default_factory=dict)  # URI to message

    def __iter__(self) -> Iterator[tuple[FileInfo, PathFields | ImageError]]:
        archive = self.archive
        since, until = archive.since or date.min, archive.until or date.max
        has_date_range = bool(archive.since or archive.until)
        for files in self._iterate_pages():
            # A page's files share a directory, and so their fields, unless the name has one.
            fields = archive.parse_path(files[0].uri)
            parse_each = archive.pattern.reads_filename(archive.get_relative_path(files[0].uri))
            for file in files:
                if parse_each:
                    fields = archive.parse_path(file.uri)
                if has_date_range and not since <= get_capture_time(file, fields).date() <= until:
                    self.has_excluded_days = True
                elif is_image(file.uri) or file.uri == archive.source:
                    yield file, fields
                else:
                    self.non_image_count += 1

    def _iterate_pages(self) -> Iterator[list[FileInfo]]:
        source = self.archive.source
        if file := filesystem.stat_file(source):
            return iter([[file]])
        if not filesystem.path_exists(source):
            raise NotFoundError(f"{filesystem.redact_credentials(source)} does not exist.")
        return walk_in_parallel(source, self._should_descend, self._record_unreadable)

    def _should_descend(self, directory: str) -> bool:
        archive = self.archive
        if directory == archive.results or directory.endswith("/_overlays"):
            return False
        in_range = archive.pattern.may_contain_dates(
            archive.get_relative_path(directory),
            archive.since or date.min,
            archive.until or date.max,
        )
        self.has_excluded_days |= not in_range
        return in_range and is_visible(directory)

    def _record_unreadable(self, directory: str, error: StorageError) -> None:
        self.unreadable_directories[escape_non_utf8(directory)] = escape_non_utf8(str(error))


def walk_in_parallel(
    root: str,
    should_descend: Callable[[str], bool],
    on_unreadable: Callable[[str, StorageError], None],
) -> Iterator[list[FileInfo]]:
    """As `filesystem.walk_files`, several directories at a time. Each page has one directory."""
    thread_count = _LOCAL_THREADS if filesystem.is_local(root) else _REMOTE_THREADS
    waiting = [(root, filesystem.list_directory(root))]
    running: deque[tuple[str, Iterator[FileInfo | str], Future[list[FileInfo | str]]]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        while waiting or running:
            while waiting and len(running) < thread_count:
                directory, children = waiting.pop()
                running.append((directory, children, pool.submit(_read_page, children)))
            directory, children, future = running.popleft()
            try:
                page = future.result()
            except StorageError as error:
                if directory == root or not filesystem.is_permission_error(error):
                    raise
                on_unreadable(directory, error)
                continue
            subdirectories = [child for child in page if isinstance(child, str)]
            for subdirectory in sorted(filter(should_descend, subdirectories), reverse=True):
                waiting.append((subdirectory, filesystem.list_directory(subdirectory)))
            if len(page) == _PAGE_SIZE:
                waiting.append((directory, children))
            if files := [child for child in page if not isinstance(child, str)]:
                yield files


def _read_page(children: Iterator[FileInfo | str]) -> list[FileInfo | str]:
    return list(islice(children, _PAGE_SIZE))
