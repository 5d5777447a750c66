"""The images on which the gate judges a category's models. Test images are never among them."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from faultline import filesystem
from faultline.errors import FaultlineError
from faultline.evaluation.gate import Group
from faultline.evaluation.gate_samples import LARGE_DEFECT_COUNT, GateSample
from faultline.hashing import compute_sha256
from faultline.storage.feedback import Feedback, Label, Mark
from faultline.storage.holdout import list_holdout
from faultline.storage.home import Home

if TYPE_CHECKING:
    from faultline.workflows.training.plan import TrainingPlan

log = logging.getLogger(__name__)


class GateDataset:
    """A mark overrides an image's other label, so a marked image is in a marked group only."""

    def __init__(self, home: Home, category: str) -> None:
        self._home, self._category = home, category
        self._directory = home.get_category_directory("evidence", category)
        self._feedback = Feedback(home, category)

    def save_validation_manifest(self, plan: "TrainingPlan") -> None:
        """If the holdout is empty, also copies training images as bases for synthetic defects."""
        rows = [(i.sample.file.uri, i.metadata.digest, i.sample.defective) for i in plan.validation]
        filesystem.write_json(f"{self._directory}/validation.json", rows)
        if self.list_holdout():
            return
        stale_uris = set(self._list_copies())
        images = sorted(plan.train_images, key=lambda image: image.sample.is_marked_good)
        for index, image in enumerate(images[:LARGE_DEFECT_COUNT]):
            uri = f"{self._directory}/good/{index}"
            filesystem.write_bytes(uri, filesystem.read_bytes(image.sample.file.uri))
            stale_uris.discard(uri)
        for uri in stale_uris:
            filesystem.remove_file(uri)

    def list_base_images(self) -> dict[str, str]:
        """The URIs of the good images to paint defects on, by name."""
        uris = [sample.name for sample in self.list_holdout() or self.list_training_copies()]
        return {f"good {uri.rpartition('/')[2][:12]}": uri for uri in uris}

    def list_holdout(self) -> list[GateSample]:
        return [
            GateSample("held-out good", uri, uri, digest)
            for digest, uri in list_holdout(self._home, self._category).items()
            if digest not in self._marks
        ]

    def list_training_copies(self) -> list[GateSample]:
        """The base images of a category that has no holdout."""
        digests = {uri: compute_sha256(filesystem.read_bytes(uri)) for uri in self._list_copies()}
        return [
            GateSample("training good", uri, uri, digest)
            for uri, digest in digests.items()
            if digest not in self._marks or self._marks[digest].label == "good"
        ]

    def list_marked(self, label: Label) -> list[GateSample]:
        """Newest first."""
        group: Group = "marked defects" if label == "defective" else "marked good"
        marks = (mark for mark in self._marks.values() if mark.label == label)
        return [
            GateSample(group, mark.uri or uri, uri, mark.content)
            for mark in sorted(marks, key=lambda mark: mark.when, reverse=True)
            for uri in [self._feedback.get_image_uri(mark.content)]
        ]

    def iterate_validation(self, *, skip_missing: bool = False) -> Iterator[GateSample]:
        rows = filesystem.read_json(f"{self._directory}/validation.json", [])
        for stored_uri, digest, is_defective in rows:
            if digest in self._marks:
                continue
            if filesystem.stat_file(uri := self._home.resolve_moved_uri(stored_uri)):
                group: Group = "validation defects" if is_defective else "validation good"
                yield GateSample(group, uri, uri, digest)
            elif not skip_missing:
                raise FaultlineError(
                    f"The validation image {uri} no longer exists. Run `faultline train` again."
                )

    def list_replay_samples(self, results: str, count: int) -> list[GateSample]:
        """The category's newest `count` images in a results directory."""
        from faultline.storage.result_table import ResultTable

        table = ResultTable(
            ["id", "uri", "category", "verdict", "taken_at", "scored_at", "content"]
        )
        table.sync_parts({filesystem.normalize_uri(results): None})
        sql = """select uri, content from latest where category = ? and verdict != 'error'
            order by taken_at desc, uri limit ?"""
        samples = [
            GateSample("replayed", row["uri"], row["uri"], row["content"])
            for row in table.run_query(sql, self._category, count)
            if row["content"] not in self._marks and filesystem.stat_file(row["uri"])
        ]
        if not samples:
            log.warning("gate.replay: %s holds no images of %s to replay.", results, self._category)
        return samples

    def _list_copies(self) -> list[str]:
        files = filesystem.walk_files(f"{self._directory}/good")
        return sorted(file.uri for file in files if not file.uri.endswith(".partial"))

    @cached_property
    def _marks(self) -> dict[str, Mark]:
        return self._feedback.get_marks()
