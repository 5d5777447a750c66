"""Files by URI: a local path or any fsspec URL. Names are never read as patterns."""

import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from faultline.errors import FaultlineError, StorageError
from faultline.hashing import hash_values

# Ten attempts with random backoff cover a server restart of about 30 seconds.
_S3_CONFIG = {"retries": {"max_attempts": 10, "mode": "standard"}}
# The modification time's key in the file info of s3fs, adlfs, gcsfs and other implementations.
_MODIFIED_KEYS = ("LastModified", "last_modified", "mtime", "updated", "created")
log = logging.getLogger(__name__)


class FileInfo(NamedTuple):
    uri: str
    size: int
    modified: float  # seconds since the epoch
    version_token: str  # changes when the file is written or replaced


def is_local(uri: str) -> bool:
    return "://" not in uri


def normalize_uri(uri: str | os.PathLike[str]) -> str:
    """The canonical form of a location, as keys and results store it."""
    text = os.fspath(uri).removeprefix("file://")
    if is_local(text):
        return os.path.abspath(os.path.expanduser(text))
    return text.rstrip("/")


def redact_credentials(text: str) -> str:
    """`text` without the credentials that a URL in it carries."""
    text = re.sub(r"(?<=://)[^/\s]+@", "***@", text)
    return re.sub(
        r"(?i)([?&][\w-]*(?:sig|token|key|password|credential)[\w-]*=)[^&\s]+", r"\1***", text
    )


def escape_name(name: str) -> str:
    """Maps `name`, injectively, to one path segment that is also a valid MLflow name."""
    escaped = re.sub(
        r"[^\w .-]|^[. ]|[. ]$",
        lambda match: "".join(f"%{byte:02X}" for byte in os.fsencode(match[0])),
        name,
    )
    return (
        escaped if len(escaped.encode()) <= 120 else f"{quote(escaped)[:80]}%-{hash_values(name)}"
    )


def get_node_cache_directory() -> Path:
    """The node-local cache for compiled graphs and downloaded weights."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "faultline"


def get_filesystem(uri: str) -> tuple[Any, str]:
    """The fsspec file system of `uri`, and the path within it. Listings are never cached."""
    import fsspec

    if is_local(uri):
        return fsspec.filesystem("file"), uri
    protocol, _, path = uri.partition("://")
    if protocol in ("s3", "s3a"):  # url_to_fs would read "::" in a key as a chain of URLs
        return fsspec.filesystem("s3", use_listings_cache=False, config_kwargs=_S3_CONFIG), path
    return fsspec.url_to_fs(uri, use_listings_cache=False)  # type: ignore[no-any-return]


@contextmanager
def _translate_storage_errors(action: str, uri: str) -> Iterator[None]:
    """Converts a storage library's exception to a StorageError that names `uri`."""
    try:
        yield
    except (FileNotFoundError, FileExistsError, FaultlineError):
        raise
    except Exception as error:
        advice = " Check the endpoint and the credentials (AWS_*)." if uri.startswith("s3") else ""
        reason = getattr(error, "strerror", None) or error
        raise StorageError(
            redact_credentials(f"Cannot {action} {uri}: {reason}.{advice}")
        ) from error


def read_bytes(uri: str, start: int | None = None, end: int | None = None) -> bytes:
    with _translate_storage_errors("read", uri):
        if is_local(uri) and start is None and end is None:
            with open(uri, "rb", buffering=0) as file:
                return file.read()
        fs, path = get_filesystem(uri)
        # With concurrency, s3fs sends a HEAD request for the size before each GET.
        options = {"max_concurrency": 1} if "s3" in fs.protocol else {}
        return bytes(fs.cat_file(path, start=start, end=end, **options))


def read_json(uri: str, missing: Any = None) -> Any:
    try:
        return json.loads(read_bytes(uri))
    except FileNotFoundError:
        return missing


def write_bytes(uri: str, data: bytes, *, durable: bool = True) -> None:
    """Replaces the file atomically. With `durable`, a local file is also synced to disk."""
    with _translate_storage_errors("write", uri):
        if not is_local(uri):
            fs, path = get_filesystem(uri)
            fs.pipe_file(path, data)
            return
        target = Path(uri)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f"_{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def upload_file(path: Path, uri: str) -> None:
    """Copies a local file that may be larger than memory."""
    with _translate_storage_errors("write", uri):
        fs, target = get_filesystem(uri)
        if is_local(uri):
            Path(uri).parent.mkdir(parents=True, exist_ok=True)
        fs.put_file(str(path), target)


def write_json(uri: str, value: object) -> None:
    write_bytes(uri, json.dumps(value, indent=1).encode())


def write_if_absent(uri: str, data: bytes) -> bool:
    """Writes an object only if there is none, and returns whether it did."""
    try:
        with _translate_storage_errors("write", uri):
            if is_local(uri):
                Path(uri).parent.mkdir(parents=True, exist_ok=True)
            fs, path = get_filesystem(uri)
            fs.pipe_file(path, data, mode="create")
    except FileExistsError:
        return False
    except StorageError:  # s3fs recognizes only Amazon's message for a failed precondition
        if stat_file(uri):
            return False
        raise
    return True


def remove_file(uri: str) -> None:
    with suppress(FileNotFoundError), _translate_storage_errors("delete", uri):
        fs, path = get_filesystem(uri)
        fs.rm_file(path)


def remove_tree(uri: str) -> None:
    if is_local(uri):
        shutil.rmtree(uri, ignore_errors=True)
        return
    for file in list(walk_files(uri)):
        remove_file(file.uri)


def stat_file(uri: str) -> FileInfo | None:
    """The file at `uri`, or None if it is a directory or does not exist."""
    with suppress(FileNotFoundError), _translate_storage_errors("read", uri):
        if is_local(uri):
            return _make_local_info(uri, os.stat(uri)) if os.path.isfile(uri) else None
        fs, path = get_filesystem(uri)
        info = fs.info(path)
        return _make_remote_info(uri, info) if info["type"] == "file" else None
    return None


def path_exists(uri: str) -> bool:
    with _translate_storage_errors("read", uri):
        fs, path = get_filesystem(uri)
        try:
            fs.info(path)
        except FileNotFoundError:
            return False
    return True


def list_directory(directory: str) -> Iterator[FileInfo | str]:
    """A FileInfo for each file and a URI for each subdirectory. A missing directory is empty."""
    with suppress(FileNotFoundError), _translate_storage_errors("list", directory):
        if is_local(directory):
            yield from _list_local_directory(directory)
            return
        fs, path = get_filesystem(directory)
        if "s3" in fs.protocol:
            yield from _list_s3_directory(fs, path, directory)
            return
        for info in fs.ls(path, detail=True):
            if name := info["name"].lstrip("/")[len(path.strip("/")) :].strip("/"):
                uri = f"{directory}/{name}"
                yield uri if info["type"] == "directory" else _make_remote_info(uri, info)


def is_permission_error(error: StorageError) -> bool:
    return isinstance(error.__cause__, PermissionError)


def _log_unreadable(directory: str, error: StorageError) -> None:
    log.warning("%s The directory is skipped.", error)


def walk_files(
    root: str,
    should_descend: Callable[[str], bool] = lambda _: True,
    on_unreadable: Callable[[str, StorageError], None] = _log_unreadable,
) -> Iterator[FileInfo]:
    """Every file below `root`, in the subdirectories whose URI satisfies `should_descend`.

    A subdirectory that denies permission is passed to `on_unreadable` and skipped. Any other
    failure, and any failure on `root` itself, raises StorageError.
    """
    directories = []
    for child in list_directory(root):
        if isinstance(child, FileInfo):
            yield child
        elif should_descend(child):
            directories.append(child)
    for directory in sorted(directories):
        try:
            yield from walk_files(directory, should_descend, on_unreadable)
        except StorageError as error:
            if not is_permission_error(error):
                raise
            on_unreadable(directory, error)


def _list_s3_directory(fs: Any, path: str, directory: str) -> Iterator[FileInfo | str]:
    """Pages through the keys, which `fs.ls` would hold in memory all at once.

    A key such as `a//b` is in a subdirectory with an empty name, whose URI ends with a slash.
    """
    bucket, _, prefix = f"{path}/".partition("/")
    query = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/"}
    fs.connect()
    parser_factory = fs.session.get_component("response_parser_factory")
    parser_factory.set_parser_defaults(timestamp_parser=_parse_s3_timestamp)
    while True:
        page = fs.call_s3("list_objects_v2", **query)
        for child in page.get("CommonPrefixes", []):
            yield f"{directory}/{child['Prefix'][len(prefix) : -1]}"
        for child in page.get("Contents", []):
            if name := child["Key"][len(prefix) :]:  # empty for the directory's own marker
                yield _make_remote_info(f"{directory}/{name}", child | {"size": child["Size"]})
        if not page.get("IsTruncated"):
            return
        query["ContinuationToken"] = page["NextContinuationToken"]


def _parse_s3_timestamp(text: str) -> datetime:
    """botocore's general parser would take three quarters of a listing's CPU time."""
    try:
        return datetime.fromisoformat(text)
    except ValueError:  # an HTTP date, in a response header
        return parsedate_to_datetime(text)


def _list_local_directory(directory: str) -> Iterator[FileInfo | str]:
    with os.scandir(directory) as children:
        for child in children:
            try:
                if not child.is_dir():
                    yield _make_local_info(child.path, child.stat())
                elif not (child.is_symlink() and _is_symlink_cycle(child.path)):
                    yield child.path
            except OSError:  # such as a dangling link: reading the file reports the cause
                yield FileInfo(child.path, 0, 0.0, "")


def _is_symlink_cycle(link: str) -> bool:
    return any(os.path.samefile(link, parent) for parent in Path(link).parents)


def _make_local_info(path: str, status: os.stat_result) -> FileInfo:
    # ctime and the inode reveal a replacement that keeps the size and mtime. On Windows,
    # os.scandir and os.stat disagree on the inode.
    inode = 0 if os.name == "nt" else status.st_ino
    token = f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{inode}"
    return FileInfo(path, status.st_size, status.st_mtime, token)


def _make_remote_info(uri: str, info: dict[str, Any]) -> FileInfo:
    timestamp = next(filter(None, map(info.get, _MODIFIED_KEYS)), 0.0)
    if isinstance(timestamp, str):
        timestamp = datetime.fromisoformat(timestamp)
    modified = timestamp.timestamp() if isinstance(timestamp, datetime) else float(timestamp)
    version = info.get("ETag") or info.get("etag") or modified
    return FileInfo(uri, info["size"], modified, f"{info['size']}-{version}")
