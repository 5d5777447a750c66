"""The embedded registry: MLflow's SQLite database and artifacts, inside FAULTLINE_HOME."""

import math
import shutil
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

from faultline import filesystem
from faultline.hashing import hash_values
from faultline.locks import acquire_lock
from faultline.storage.home import Home

EXPERIMENT_NAME = "faultline"
_MTIME_RESOLUTION_SECONDS = 2.0  # two writes this close may leave the same modification time
# Every (table, column) in which MLflow stores an absolute artifact location.
_LOCATION_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def make_sqlite_uri(path: str) -> str:
    return f"sqlite:///{quote(path)}"


def get_artifact_location(home: Home) -> str:
    """The home's artifact directory, as the URI that MLflow stores."""
    return Path(home.artifacts).as_uri() if filesystem.is_local(home.uri) else home.artifacts


def get_database_stamp(home: Home) -> str | None:
    """A key that changes with every write to the database. None just after a write."""
    files = [filesystem.stat_file(f"{home.database}{suffix}") for suffix in ("", "-wal")]
    modified = max((file.modified for file in files if file), default=math.inf)
    return hash_values(files) if time.time() - modified > _MTIME_RESOLUTION_SECONDS else None


def prepare_database(home: Home) -> None:
    """Creates the database if it is missing, and updates its paths if the home has moved."""
    database = Path(home.database)
    if not database.exists():
        with acquire_lock(home.get_lock_uri("mlflow")):
            if not database.exists():
                _create_database(database)
    try:
        _relocate_artifacts(database, get_artifact_location(home))
    except sqlite3.OperationalError as error:  # a read-only copy serves from its model directories
        if not error.sqlite_errorname.startswith(("SQLITE_READONLY", "SQLITE_CANTOPEN")):
            raise


def _create_database(database: Path) -> None:
    """Migrates a temporary file, since MLflow refuses one whose migration was interrupted."""
    from mlflow import MlflowClient

    with tempfile.TemporaryDirectory() as scratch:
        uri = make_sqlite_uri(f"{scratch}/mlflow.db")
        MlflowClient(uri, uri).search_registered_models()
        shutil.copy(f"{scratch}/mlflow.db", partial := database.with_suffix(".partial"))
    partial.replace(database)


def _relocate_artifacts(database: Path, location: str) -> None:
    """Replaces the stored artifact prefix in one transaction. MLflow has no API for this."""
    with closing(sqlite3.connect(database, timeout=30)) as connection, connection:
        stale_locations = connection.execute(
            """select artifact_location from experiments where name = ?
            and artifact_location like 'file://%/mlflow-artifacts' and artifact_location != ?""",
            (EXPERIMENT_NAME, location),
        ).fetchall()
        for (stale_location,) in stale_locations:
            for table, column in _LOCATION_COLUMNS:
                connection.execute(
                    f"""update {table} set {column} = :new || substr({column}, length(:old) + 1)
                    where instr({column} || '/', :old || '/') = 1""",
                    {"old": stale_location, "new": location},
                )
