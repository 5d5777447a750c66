"""MLflow runs: one for each training job, each category in it, and each decision."""

import json
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from mlflow.entities import Metric, Param

from faultline import filesystem
from faultline.config import flatten_settings
from faultline.errors import FaultlineError
from faultline.hashing import hash_values
from faultline.inspection import serialization
from faultline.registry import flavour
from faultline.registry.embedded import EXPERIMENT_NAME, get_artifact_location
from faultline.registry.versions import Registry, Version

_MAX_LOSS_POINTS = 100
_MAX_NAME_LENGTH = 200  # MLflow allows 250 characters in a key, which leaves room for a suffix
_MAX_VALUE_LENGTH = 6000


@contextmanager
def start_run(
    registry: Registry, name: str, params: Mapping[str, Any], parent: str | None = None
) -> Iterator[str]:
    """Yields the run's id, and ends the run as finished or failed. Its name gains the time."""
    name = f"{name[:_MAX_NAME_LENGTH]} {datetime.now(UTC):%Y-%m-%d %H:%M:%SZ}"
    tags = {"mlflow.parentRunId": parent} if parent else {}
    with registry.translate_errors():
        experiment_id = _get_or_create_experiment(registry)
        run_id = registry.client.create_run(experiment_id, run_name=name, tags=tags).info.run_id
    status = "FAILED"
    try:
        with registry.translate_errors():
            registry.client.log_batch(run_id, params=_make_params(params))
        yield run_id
        status = "FINISHED"
    finally:
        with suppress(FaultlineError), registry.translate_errors():
            registry.client.set_terminated(run_id, status)


def log_metrics(registry: Registry, run_id: str, values: Mapping[str, object]) -> None:
    """Logs the numeric `values`, and ignores the others."""
    now = int(time.time() * 1000)
    metrics = [
        Metric(_escape_key(name), value, now, 0)
        for name, value in values.items()
        if isinstance(value, int | float)
    ]
    with registry.translate_errors():
        registry.client.log_batch(run_id, metrics=metrics)


def register_model(
    registry: Registry, category: str, fingerprint: str, parent: str | None = None
) -> Version:
    """Logs a model directory of the home, with its report, and registers it as a new version."""
    directory = registry.home.get_model_directory(category, fingerprint)
    card, tensors = serialization.read_model(directory)
    params = asdict(card.recipe) | {
        "category": category,
        "fingerprint": fingerprint,
        "data_fingerprint": hash_values(card.trained_on),
        "training_images": len(card.trained_on),
        "weights_sha256": card.encoding.backbone.sha256,
        "promise": card.promise,
    }
    thresholds = {f"threshold.{name}": value for name, value in asdict(card.thresholds).items()}
    with (
        start_run(registry, category, params, parent) as run_id,
        tempfile.TemporaryDirectory() as scratch,
    ):
        log_metrics(registry, run_id, thresholds | read_metrics(directory))
        _copy_artifacts(directory, scratch)
        with registry.translate_errors():
            registry.client.log_batch(run_id, metrics=_downsample_loss(tensors["loss"]))
            registry.client.log_artifacts(run_id, scratch)
        version = registry.register_version(category, fingerprint, run_id)
        with suppress(FaultlineError), registry.translate_errors():  # the version exists anyway
            name = f"{category[:_MAX_NAME_LENGTH]} v{version.number}"
            registry.client.update_run(run_id, name=name)
    return version


def read_metrics(model_directory: str) -> dict[str, float | None]:
    """The metrics of a model's training report. Empty if it has none."""
    return dict(
        filesystem.read_json(f"{model_directory}/report/report.json", {}).get("metrics", {})
    )


def restore_artifacts(registry: Registry, version: Version, *, force: bool = False) -> None:
    """Uploads the version's model and report again, if MLflow lacks the model or `force` is set."""
    if not force and registry.has_artifacts(version):
        return
    run_artifact_uri = registry.get_source_uri(version).removesuffix("/model")
    with tempfile.TemporaryDirectory() as scratch:
        _copy_artifacts(registry.fetch_model_directory(version), scratch)
        with registry.open_artifacts(run_artifact_uri) as repository:
            repository.log_artifacts(scratch)


def record_failure(registry: Registry, category: str, error: str, parent: str) -> None:
    """Logs a failed run, if MLflow is reachable."""
    params = {"category": category, "error": error}
    with suppress(FaultlineError), start_run(registry, f"failed: {category}", params, parent):
        raise FaultlineError(error)  # ends the run as failed


def record_decision(
    registry: Registry, version: Version, decision: str, who: str, evidence: Mapping[str, Any]
) -> None:
    """Logs a run under the version's own run, and sets the version's status to `decision`."""
    params = {
        "category": version.category,
        "version": version.number,
        "decision": decision,
        "who": who,
    } | {name: evidence[name] for name in ("champion", "reason", "reasons") if evidence.get(name)}
    name = f"{decision}: {version.category} v{version.number}"
    text = filesystem.redact_credentials(json.dumps(evidence, indent=1))
    with start_run(registry, name, params, version.run) as run_id, registry.translate_errors():
        registry.client.log_text(run_id, text, "decision.json")
    registry.set_status(version, decision)


def _copy_artifacts(model_directory: str, destination: str) -> None:
    """A run's artifacts: the files of the report, and the pyfunc model in `model`."""
    for file in filesystem.walk_files(report := f"{model_directory}/report"):
        data = filesystem.read_bytes(file.uri)
        filesystem.write_bytes(destination + file.uri.removeprefix(report), data, durable=False)
    flavour.save_pyfunc_model(model_directory, Path(destination, "model"))


def _get_or_create_experiment(registry: Registry) -> str:
    if experiment := registry.client.get_experiment_by_name(EXPERIMENT_NAME):
        if experiment.lifecycle_stage == "deleted":  # MLflow keeps its name reserved
            registry.client.restore_experiment(experiment.experiment_id)
        return str(experiment.experiment_id)
    # A server chooses the artifact location. Without one, MLflow uses the working directory.
    has_server = registry.uri.startswith(("http", "databricks"))
    location = None if has_server else get_artifact_location(registry.home)
    return str(registry.client.create_experiment(EXPERIMENT_NAME, location))


def _make_params(values: Mapping[str, Any]) -> list[Param]:
    return [
        Param(_escape_key(name), filesystem.redact_credentials(str(value))[:_MAX_VALUE_LENGTH])
        for name, value in flatten_settings(values).items()
    ]


def _escape_key(name: str) -> str:
    """A key that MLflow accepts. A changed name gains a hash, so distinct names stay distinct."""
    key = re.sub(r"[^\w. -]|^\.", "_", name)[:_MAX_NAME_LENGTH].rstrip(". ")
    return key if key == name else f"{key}-{hash_values(name)[:8]}"


def _downsample_loss(loss: np.ndarray) -> list[Metric]:
    if not len(loss):
        return []
    now = int(time.time() * 1000)
    return [
        Metric("loss", float(loss[steps].mean()), now, int(steps[-1]))
        for steps in np.array_split(np.arange(len(loss)), min(_MAX_LOSS_POINTS, len(loss)))
    ]
