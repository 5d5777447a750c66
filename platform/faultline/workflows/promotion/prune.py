"""`faultline prune`: deletes the versions, features, graphs and overlays that nothing needs."""

import logging
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from faultline import filesystem
from faultline.errors import FaultlineError, ModelError
from faultline.filesystem import FileInfo
from faultline.inspection.serialization import read_card
from faultline.locks import acquire_lock
from faultline.registry.versions import Registry, Version
from faultline.storage import results
from faultline.storage.feature_cache import FeatureCache
from faultline.storage.home import Home
from faultline.workflows.context import Context
from faultline.workflows.promotion.promote import ROLLED_BACK, lock_aliases

Kind = Literal["versions", "features", "graphs", "overlays"]
_GRAPH_MAX_IDLE_DAYS = 30  # the graph cache is shared by every home on the machine

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PrunedItem:
    kind: Kind
    name: str
    files: int
    bytes: int


@dataclass(frozen=True)
class PruneSummary:
    dry_run: bool
    items: list[PrunedItem]
    freed_bytes: int


_Deletion = tuple[PrunedItem, Callable[[], None]]


def prune_home(context: Context, dry_run: bool = False) -> PruneSummary:
    """Each finder holds its lock while it is suspended, so deletions run under that lock."""
    items = []
    for finder in (
        _find_versions_and_features(context.registry),
        _find_idle_graphs(),
        _find_orphaned_overlays(context.home),
    ):
        for item, delete in finder:
            if item.files or item.kind == "versions":
                items.append(item)
                if not dry_run:
                    delete()
    return PruneSummary(dry_run, items, sum(item.bytes for item in items))


def _find_versions_and_features(registry: Registry) -> Iterator[_Deletion]:
    home = registry.home
    with acquire_lock(home.get_lock_uri("train")):
        categories = sorted(registry.list_aliases())
        for category in categories:
            with lock_aliases(home, category):
                yield from _find_unused_versions(registry, category)
        if categories:  # an empty registry may be the wrong one
            yield from _find_unused_features(home, _collect_used_digests(registry, categories))


def _find_unused_versions(registry: Registry, category: str) -> Iterator[_Deletion]:
    """A rolled-back version stays too: its status is what keeps `train` from promoting it again."""
    versions, history = registry.list_versions(category), registry.get_champion_history(category)
    kept_fingerprints = {
        version.fingerprint
        for version in versions
        if version.aliases
        or version.number in history
        or version.status == ROLLED_BACK
        or version == versions[-1]
    }
    for version in versions:
        if version.fingerprint not in kept_fingerprints:
            directory = registry.home.get_model_directory(category, version.fingerprint)
            sizes = [file.size for file in filesystem.walk_files(directory)]
            sizes += registry.list_artifact_sizes(version)
            item = PrunedItem("versions", f"{category} v{version.number}", len(sizes), sum(sizes))
            yield item, partial(_delete_version, registry, version, directory)


def _delete_version(registry: Registry, version: Version, directory: str) -> None:
    registry.delete_version(version)
    filesystem.remove_tree(directory)


def _collect_used_digests(registry: Registry, categories: Sequence[str]) -> dict[str, set[str]]:
    """By encoder key, the images whose features the next `train` would read."""
    digests: dict[str, set[str]] = defaultdict(set)
    for category in categories:
        if registry.is_retired(category):
            continue
        # The metadata cache has the digest of every image in the category's data set.
        cache_files = filesystem.walk_files(
            registry.home.get_category_directory("surveys", category)
        )
        cache_text = b" ".join(filesystem.read_bytes(file.uri) for file in cache_files)
        scanned = re.findall("[0-9a-f]{64}", cache_text.decode(errors="replace"))
        versions = registry.list_versions(category)
        for version in versions:
            if version.aliases or version == versions[-1]:
                with suppress(ModelError):
                    card = read_card(registry.fetch_model_directory(version))
                    digests[card.encoding.key].update(
                        scanned, card.trained_on, card.trained_on_defects
                    )
    return digests


def _find_unused_features(home: Home, used_digests: dict[str, set[str]]) -> Iterator[_Deletion]:
    """The cache of each unused encoder, and in the others, each shard with no used image."""
    for directory in sorted(
        c for c in filesystem.list_directory(home.features) if isinstance(c, str)
    ):
        files = list(filesystem.walk_files(directory))
        if not (digests := used_digests.get(directory.rpartition("/")[2])):
            item, _ = _make_deletion("features", directory, files)
            yield item, partial(filesystem.remove_tree, directory)
            continue
        index = FeatureCache(directory).load_index()
        used_shards = {index[digest].shard for digest in digests & index.keys()}
        unused = (
            file
            for file in files
            if file.uri.endswith(".safetensors") and file.uri.rpartition("/")[2] not in used_shards
        )
        yield _make_deletion("features", directory, unused)


def _find_idle_graphs() -> Iterator[_Deletion]:
    directory = str(filesystem.get_node_cache_directory() / "graphs")
    graphs: dict[str, list[FileInfo]] = defaultdict(list)
    for file in filesystem.walk_files(directory):
        if not file.uri.endswith(".lock"):
            graphs[os.path.splitext(file.uri)[0]].append(file)
    cutoff = time.time() - _GRAPH_MAX_IDLE_DAYS * 86400
    idle = (
        file
        for files in graphs.values()
        if all(f.modified < cutoff and os.path.getatime(f.uri) < cutoff for f in files)
        for file in files
    )
    yield _make_deletion("graphs", directory, idle)


def _find_orphaned_overlays(home: Home) -> Iterator[_Deletion]:
    """Overlays that no result row refers to. The server expires those of online results itself."""
    for root in home.list_results_directories():
        directory = f"{root}/_overlays"
        try:
            if not filesystem.path_exists(directory):
                continue
            with acquire_lock(f"{root}/_lock"):
                used_uris = {
                    f"{root}/{path}"
                    for part in results.list_parts(root)
                    for path in results.read_part(part.uri, ["overlay"])["overlay"].to_pylist()
                }
                orphans = (f for f in filesystem.walk_files(directory) if f.uri not in used_uris)
                yield _make_deletion("overlays", directory, orphans)
        except (FaultlineError, OSError, KeyError) as error:
            log.warning(
                "The overlays in %s are kept: %s", filesystem.redact_credentials(root), error
            )


def _make_deletion(kind: Kind, name: str, unused: Iterable[FileInfo]) -> _Deletion:
    files = list(unused)

    def delete_files() -> None:
        for file in files:
            filesystem.remove_file(file.uri)

    name = filesystem.redact_credentials(name)
    return PrunedItem(kind, name, len(files), sum(file.size for file in files)), delete_files
