"""An exported model directory: writing one, loading it, and reloading it when it is replaced."""

import json
import logging
import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import PurePath

from faultline import filesystem
from faultline.errors import ModelError, describe_error
from faultline.hashing import compute_sha256
from faultline.inspection.inspector import Inspector, load
from faultline.models.onnx_graph import (
    GRAPH_DIRECTORY,
    OnnxGraph,
    write_graph_file,
)
from faultline.models.runtime import Runtime

_MANIFEST_NAME = "export.json"
_POLL_SECONDS = 0.5
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportedModel:
    category: str
    version: int
    directory: str
    inspector: Inspector
    card_json: bytes  # model.json as it was loaded; the file may be replaced later


def write_exported_model(directory: str, inspector: Inspector, category: str, version: int) -> None:
    """Writes the model, its backbone and its ONNX graphs, which load without torch or a network."""
    graph_directory = f"{directory}/{GRAPH_DIRECTORY}"
    onnx_inspector = Inspector(inspector.card, inspector.tensors, Runtime("onnx"))
    graph_names = {
        PurePath(write_graph_file(graph_directory, graph.name, graph.read_bytes())).name
        for graph in onnx_inspector.get_graphs().values()
        if isinstance(graph, OnnxGraph)
    }
    inspector.save(directory, with_backbone=True)
    card_sha256 = compute_sha256(filesystem.read_bytes(f"{directory}/model.json"))
    filesystem.write_json(
        f"{directory}/{_MANIFEST_NAME}",
        {"category": category, "version": version, "card_sha256": card_sha256},
    )
    for file in list(filesystem.walk_files(graph_directory)):
        path = PurePath(file.uri)
        if path.match(f"*-{'?' * 64}.onnx") and path.name not in graph_names:
            filesystem.remove_file(file.uri)


def load_exported_model(directory: str, runtime: Runtime) -> ExportedModel:
    """Loads and warms up the model.

    A directory from `Inspector.save` has no manifest: its name is the category, with version 0.
    """
    inspector = load(directory, runtime=runtime)
    card_json = filesystem.read_bytes(f"{directory}/model.json")
    manifest_uri = f"{directory}/{_MANIFEST_NAME}"
    try:
        manifest = json.loads(filesystem.read_bytes(manifest_uri))
        if manifest["card_sha256"] != compute_sha256(card_json):
            raise ValueError("card_sha256 is not the hash of model.json")
        category, version = str(manifest["category"]), int(manifest["version"])
    except FileNotFoundError:
        category, version = PurePath(directory).name, 0
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(
            f"{filesystem.redact_credentials(manifest_uri)} is invalid ({error}). "
            "Export or copy the whole directory again."
        ) from None
    inspector.warm_up()
    for graph in inspector.get_graphs().values():  # Grad-CAM's file may be replaced before its use
        if isinstance(graph, OnnxGraph):
            _ = graph.session
    return ExportedModel(category, version, directory, inspector, card_json)


class ModelFollower(AbstractContextManager["ModelFollower"]):
    """Holds the newest valid model of a directory, and polls for a replacement in a thread."""

    def __init__(self, directory: str, runtime: Runtime) -> None:
        self._directory, self._runtime = filesystem.normalize_uri(directory), runtime
        self._loaded_files = self._list_files()
        self.current = load_exported_model(self._directory, runtime)
        self.error: str | None = None  # why the directory's present contents do not load
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run_poll_loop, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _list_files(self) -> set[filesystem.FileInfo]:
        files = filesystem.walk_files(self._directory, lambda uri: uri.endswith(GRAPH_DIRECTORY))
        return set(files)

    def _run_poll_loop(self) -> None:
        previous_files = self._loaded_files
        while not self._closed.wait(_POLL_SECONDS):
            try:
                files = self._list_files()
                is_stable, previous_files = files == previous_files, files
                if is_stable and files != self._loaded_files:
                    self._reload_model(files)
            except Exception as error:  # the previous model must keep running
                if (message := describe_error(error)) != self.error:
                    log.error("Still using version %d: %s", self.current.version, message)
                self.error = message

    def _reload_model(self, files: set[filesystem.FileInfo]) -> None:
        try:
            model = load_exported_model(self._directory, self._runtime)
        except ModelError:
            self._loaded_files = files  # a retry is useless until a file changes
            raise
        if self._list_files() == files:
            self.current, self.error, self._loaded_files = model, None, files
            log.info("Loaded version %d of %r.", model.version, model.category)
