"""The stages that `train` and `check` share: find the data, plan and encode, run the jobs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from faultline.datasets.layouts import find_categories
from faultline.datasets.samples import CategoryDataset
from faultline.errors import FaultlineError
from faultline.images.metadata import ImageMetadata
from faultline.models.runtime import Runtime
from faultline.storage.feedback import Feedback, Mark
from faultline.storage.home import Home
from faultline.workflows.context import Context, show_progress
from faultline.workflows.training.feature_extraction import fill_cache
from faultline.workflows.training.registry_state import RegistryState
from faultline.workflows.training.scan import scan_metadata
from faultline.workflows.training.selection import add_marked_images
from faultline.workflows.training.settings import (
    CategorySettings,
    check_category_names,
    resolve_settings,
)
from faultline.workflows.training.worker import TrainingJob

# Up to these sizes, the start of Ray Train outweighs its parallelism.
_MAX_IN_PROCESS_JOBS = 3
_MAX_IN_PROCESS_IMAGES = 1000


@dataclass(frozen=True)
class CategoryInputs:
    dataset: CategoryDataset  # with the marked images
    marks: Mapping[str, Mark]  # by digest
    state: RegistryState
    settings: CategorySettings


@dataclass(frozen=True)
class PreparedJobs:
    """Every category is a key of either `jobs` or `errors`."""

    jobs: dict[str, TrainingJob]
    errors: dict[str, FaultlineError]
    encoded_count: int


def find_datasets(
    context: Context, source: str, category_names: Sequence[str]
) -> list[CategoryDataset]:
    """Also checks the names in the config's `categories` against the data and the home."""
    config = context.config
    datasets = find_categories(source, category_names, config.data.labels)
    known_names = {dataset.name for dataset in datasets}
    if category_names and config.categories.keys() - known_names:
        with suppress(FaultlineError):
            known_names |= {d.name for d in find_categories(source, (), config.data.labels)}
    if config.categories.keys() - known_names:
        check_category_names(config, known_names | context.registry.list_aliases().keys())
    return datasets


def read_inputs(context: Context, dataset: CategoryDataset, state: RegistryState) -> CategoryInputs:
    marks = Feedback(context.home, dataset.name).get_marks()
    settings = resolve_settings(context.config, context.home, dataset.name, state)
    return CategoryInputs(add_marked_images(context.home, dataset, marks), marks, state, settings)


def prepare_jobs(
    context: Context,
    categories: Mapping[str, CategoryInputs],
    make_job: Callable[[CategoryInputs, Mapping[str, ImageMetadata]], TrainingJob],
) -> PreparedJobs:
    """Scans, plans and encodes.

    A category with an image that cannot be encoded is planned again without it. Its fingerprint
    then describes what it trains on, and the next run tries the image again.
    """
    metadata = scan_metadata(context, [inputs.dataset for inputs in categories.values()])
    jobs, errors, encoded_count = {}, {}, 0
    pending_names = list(categories)
    while pending_names:
        planned = {}
        for name in pending_names:
            try:
                planned[name] = make_job(categories[name], metadata)
            except FaultlineError as error:
                errors[name] = error
        filled = fill_cache(
            context, [(job.plan.encoding, job.images) for job in planned.values() if job.images]
        )
        encoded_count += filled.encoded_count
        pending_names = []
        for name, job in planned.items():
            key = job.plan.encoding.key
            failed = {
                image.uri: ImageMetadata(error=filled.errors[key][image.digest])
                for image in job.images
                if image.digest in filled.errors[key]
            }
            if failed:
                metadata |= failed
                pending_names.append(name)
            else:
                entries = {image.digest: filled.entries[key][image.digest] for image in job.images}
                jobs[name] = replace(job, cache_entries=entries)
    return PreparedJobs(jobs, errors, encoded_count)


def run_jobs[Result](
    context: Context,
    title: str,
    run_job: Callable[[Home, TrainingJob, Runtime], Result],
    jobs: Mapping[str, TrainingJob],
    source: str,
) -> Iterator[tuple[str, Result | FaultlineError]]:
    """Yields each category's result as it ends."""
    largest_first = dict(sorted(jobs.items(), key=lambda item: -len(item[1].images)))
    in_process = (
        len(jobs) <= _MAX_IN_PROCESS_JOBS
        and sum(len(job.images) for job in jobs.values()) <= _MAX_IN_PROCESS_IMAGES
        and not context.requires_cluster
    )
    with show_progress(title, len(jobs)) as advance:
        for named_result in context.run_jobs(
            partial(run_job, context.home), largest_first, [source], in_process=in_process
        ):
            advance(1)
            yield named_result
