"""The durable state of `watch`, in SQLite: the processed files, and an outbox for each sink.

A file and its outbox entries are committed in one transaction, so a kill can neither lose a result
nor cause a second inspection.
"""

import json
import os
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from faultline.errors import StorageError
from faultline.filesystem import FileInfo

Message = dict[str, Any]  # a result row as JSON values

_DELETED_FILE_RETENTION_SECONDS = 30 * 86400
_PRUNE_BATCH_SIZE = 2
# The exclusive lock refuses a second process, and lets WAL work without shared memory.
_SETUP_SCRIPT = """
pragma locking_mode = exclusive;
pragma journal_mode = wal;
pragma synchronous = full;
create table if not exists files (
    path blob primary key, version_token text, content text, checked_at real
) without rowid;
create index if not exists files_by_checked_at on files (checked_at);
create table if not exists outbox (sequence integer primary key, sink text, message text);
create index if not exists outbox_by_sink on outbox (sink, sequence);
"""


class Journal(AbstractContextManager["Journal"]):
    """Thread-safe. Only one process can have `path` open."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._translate_errors():
            self._connection = sqlite3.connect(path, timeout=1, check_same_thread=False)
            self._connection.executescript(_SETUP_SCRIPT)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._connection.close()

    def is_processed(self, file: FileInfo) -> bool:
        query = "select 1 from files where path = ? and version_token = ?"
        return bool(self._run_query(query, os.fsencode(file.uri), file.version_token))

    def has_content(self, file: FileInfo, content: str | None) -> bool:
        """Whether the file had the SHA-256 `content` when it was last processed."""
        query = "select 1 from files where path = ? and content = ?"
        return bool(self._run_query(query, os.fsencode(file.uri), content))

    def commit_file(
        self,
        file: FileInfo,
        content: str | None,
        message: Message | None = None,
        sink_names: Iterable[str] = (),
    ) -> None:
        """Marks `file` as processed, and appends `message` to the outbox of each sink."""
        text = json.dumps(message, default=lambda value: value.isoformat())
        with self._lock, self._translate_errors(), self._connection as connection:
            connection.execute(
                "replace into files values (?, ?, ?, ?)",
                (os.fsencode(file.uri), file.version_token, content, time.time()),
            )
            connection.executemany(
                "insert into outbox (sink, message) values (?, ?)",
                [(name, text) for name in sink_names],
            )
            self._prune_files()

    def read_outbox(self, sink_name: str, max_count: int) -> dict[int, Message]:
        """Returns the oldest undelivered messages, by sequence number."""
        query = "select sequence, message from outbox where sink = ? order by sequence limit ?"
        rows = self._run_query(query, sink_name, max_count)
        return {sequence: json.loads(text) for sequence, text in rows}

    def acknowledge_messages(self, sink_name: str, last_sequence: int) -> None:
        query = "delete from outbox where sink = ? and sequence <= ?"
        self._run_query(query, sink_name, last_sequence)

    def count_undelivered(self) -> dict[str, int]:
        return dict(self._run_query("select sink, count(*) from outbox group by sink"))

    def _prune_files(self) -> None:
        """Drops old entries of deleted files, faster than entries are added."""
        now = time.time()
        for (path,) in self._connection.execute(
            "select path from files where checked_at < ? order by checked_at limit ?",
            (now - _DELETED_FILE_RETENTION_SECONDS, _PRUNE_BATCH_SIZE),
        ).fetchall():
            if os.path.lexists(path):
                query = "update files set checked_at = ? where path = ?"
                self._connection.execute(query, (now, path))
            else:
                self._connection.execute("delete from files where path = ?", (path,))

    def _run_query(self, query: str, *parameters: object) -> list[Any]:
        with self._lock, self._translate_errors(), self._connection as connection:
            return connection.execute(query, parameters).fetchall()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorname", None) == "SQLITE_BUSY":
                raise StorageError(
                    f"Another `faultline watch` has the same directory and --out: {self._path} "
                    "is locked."
                ) from None
            raise StorageError(f"Cannot use the journal {self._path}: {error}.") from error
