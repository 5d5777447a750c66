"""`faultline score`: one row for each file, content and model version, however often it is run.

The listing streams through the backlog to the workers. They return rows as Arrow, and only the
driver writes them, under a lock.
"""

import logging
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from datetime import date
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

from faultline import filesystem
from faultline.datasets.path_pattern import PathPattern
from faultline.errors import ModelError, NotFoundError, UsageError
from faultline.locks import acquire_lock
from faultline.models.runtime import Runtime
from faultline.storage import results
from faultline.workflows.context import Context, show_progress
from faultline.workflows.scoring.archive import Archive
from faultline.workflows.scoring.backlog import Backlog
from faultline.workflows.scoring.summary import ScoreSummary, find_failure
from faultline.workflows.scoring.worker import (
    PinnedModel,
    Scorer,
    count_inferences,
    decode_pending_files,
    encode_scored_files,
)
from faultline.workflows.scoring.writer import ResultWriter

if TYPE_CHECKING:
    from faultline.registry.versions import Version

_IN_PROCESS_SHARD_SIZE = 32
_PATH_COLUMNS = {"line", "camera", "serial"}  # the standard columns that a pattern may fill
log = logging.getLogger(__name__)


def score_archive(
    context: Context,
    source: str,
    out: str,
    category: str | None = None,
    since: date | None = None,
    until: date | None = None,
    rescore: bool = False,
    version: int | None = None,
    scorer: type[Scorer] = Scorer,
) -> ScoreSummary:
    """Scores the files that are new, changed or failed.

    With `rescore`, it also scores those whose row has another version or other path fields. With
    `version`, it is a shadow run: that version scores, into its own directory within `out`.
    """
    archive = _build_archive(context, source, out, category, since, until)
    if version is not None:
        archive = replace(archive, results=results.get_shadow_directory(archive.results, version))
    with acquire_lock(results.get_lock_uri(archive.results)) as check_lock:
        versions = _select_versions(context, category, version)
        pinned = {
            name: PinnedModel(v.number, context.home.get_model_directory(name, v.fingerprint))
            for name, v in versions.items()
        }
        backlog = Backlog(
            archive,
            {name: model.version for name, model in pinned.items()},
            partial(_fetch_model, context, archive.results, versions),
            rescore=rescore,
            skip_other_categories=version is not None,
        )
        archive = backlog.archive
        local_up_to = context.config.archive.local_up_to
        backlog.fill_queue(local_up_to + 1)
        if version is None:
            context.home.register_results_directory(archive.results)

        summary = ScoreSummary(archive.source, archive.results)
        writer = ResultWriter(summary, check_lock)
        # New parts repeat the declared columns, since any of them may become the first file.
        columns = [*results.read_declared_columns(archive.results)[1], *archive.pattern.columns]
        make_scorer = partial(scorer, archive, pinned, context.config)
        encode = partial(encode_scored_files, columns, summary.run)
        with (
            _select_in_process(archive, backlog.pending_count <= local_up_to) as in_process,
            show_progress("Scoring", backlog.pending_count) as advance_progress,
            closing(_score_shards(context, backlog, make_scorer, encode, in_process)) as shards,
        ):
            try:
                for shard in shards:
                    writer.add_shard(shard)
                    advance_progress(len(shard), backlog.pending_count)
            finally:
                writer.commit_rows()
        results.declare_columns(archive.results, columns)

        listing = backlog.listing
        summary.listed = backlog.image_count + listing.non_image_count
        summary.not_images = listing.non_image_count
        summary.already_done += backlog.image_count - backlog.pending_count
        summary.other_categories = backlog.skipped_count
        summary.unreadable_directories = listing.unreadable_directories
        summary.failure = find_failure(summary, listing, context.config.archive.error_share)
    return summary


def _build_archive(
    context: Context,
    source: str,
    out: str,
    category: str | None,
    since: date | None,
    until: date | None,
) -> Archive:
    settings = context.config.archive
    pattern = PathPattern(settings.pattern, settings.category)
    if reserved := set(pattern.columns) & set(results.SCHEMA.names) - _PATH_COLUMNS:
        raise UsageError(
            f"archive.pattern: {{{min(reserved)}}} is a column of the results already. Give the "
            "field another name."
        )
    if since and until and since > until:
        raise UsageError(f"--since {since} is after --until {until}.")
    source, out = filesystem.normalize_uri(source), filesystem.normalize_uri(out)
    if source == out:
        raise UsageError(f"--out must differ from SOURCE, but both are {source}.")
    return Archive(source, out, pattern, category, since, until)


def _select_versions(
    context: Context, category: str | None, number: int | None
) -> dict[str, "Version"]:
    """Each category's champion, or its version `number` if it has one."""
    registry = context.registry
    if number is None:
        versions = registry.get_champions()
        if category and category not in versions:
            registry.get_version(category)  # raises, with the categories that exist
    elif category:
        versions = {category: registry.get_version(category, number)}
    else:
        versions = {}
        for name in registry.list_aliases():
            with suppress(NotFoundError):
                versions[name] = registry.get_version(name, number)
    if not versions:
        raise NotFoundError(
            f"No category has {'a champion' if number is None else f'a version {number}'} in the "
            f"home {context.home.uri}. Check FAULTLINE_HOME, and see `faultline models`."
        )
    return versions


def _fetch_model(
    context: Context, results_directory: str, versions: Mapping[str, "Version"], category: str
) -> None:
    """Puts the model in the home. If that fails, the category's files get error rows."""
    if version := versions.get(category):
        try:
            directory = context.registry.fetch_model_directory(version)
            results.copy_model_card(results_directory, category, version.number, directory)
        except ModelError as error:
            log.error("%s", error)


def _score_shards(
    context: Context,
    backlog: Backlog,
    make_scorer: Callable[[Runtime], Scorer],
    encode: Callable[..., pa.Table],
    in_process: bool,
) -> Generator[pa.Table]:
    archive, config = backlog.archive, context.config
    decode = partial(decode_pending_files, archive)
    if in_process or not backlog.pending_count:
        scorer = make_scorer(config.runtime)
        while (shard := backlog.take_shard(_IN_PROCESS_SHARD_SIZE)) is not None:
            yield encode(scorer(decode(shard)))
        return
    context.ensure_cluster(archive.source, archive.results)
    from faultline.cluster.connection import wait_for_resources
    from faultline.cluster.ray_data import ShardJob, size_actor_pool, stream_shards

    item_count = backlog.pending_count if backlog.is_fully_listed else sys.maxsize
    actors = size_actor_pool(config.cluster, item_count)
    wait_for_resources(replace(actors, size=1), config.cluster.start_timeout_seconds)
    job = ShardJob(make_scorer, decode, encode, count_inferences)
    yield from stream_shards(job, backlog.take_shard, actors, config.runtime)


@contextmanager
def _select_in_process(archive: Archive, requested: bool) -> Iterator[bool]:
    """Whether to score in the driver. If the last run crashed there, actors isolate the cause."""
    marker = f"{archive.results}/_scoring_in_driver"
    in_process = requested and not filesystem.stat_file(marker)
    if in_process:
        filesystem.write_bytes(marker, b"")
    try:
        yield in_process
    finally:
        filesystem.remove_file(marker)
