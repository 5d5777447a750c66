"""Compares a model's observed rates with the limits in its decision settings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from faultline.evaluation.evaluate import Evaluation, ImageResult, Outcome
from faultline.evaluation.rates import Rate
from faultline.recipe import DecisionSettings

Status = Literal["supported", "inconclusive", "exceeded"]


@dataclass(frozen=True)
class RateCheck:
    name: str
    population: str  # "good" or "defective"
    source: str  # "test" or "holdout"
    rate: Rate
    setting: str
    limit: float | None

    @property
    def status(self) -> Status | None:
        """None without a limit."""
        if self.limit is None:
            return None
        low, high = self.rate.compute_interval()
        if high <= self.limit:
            return "supported"
        return "exceeded" if low > self.limit else "inconclusive"

    def describe_result(self) -> str:
        rate, images = self.rate, f"{self.population} {self.source} images"
        if not rate.total:
            return f"{self.name.capitalize()} are not measured: there are no {images}."
        low, high = rate.compute_interval()
        observed = f"{self.name.capitalize()}: {rate.count:,} of {rate.total:,} {images}"
        if self.limit is None:
            return f"{observed}, so the true rate may be up to {high:.1%}. No limit applies."
        limit = f"{100 * self.limit:g}%"
        if self.status == "supported":
            return f"{observed}, so the true rate is at most {high:.2%}, within the {limit} limit."
        if self.status == "exceeded":
            return f"{observed}, so the true rate is at least {low:.2%}, above the {limit} limit."
        missing_count = rate.compute_required_total(self.limit) - rate.total
        return (
            f"{observed}, so the true rate may be up to {high:.1%}. Showing that it is within "
            f"{limit} takes {missing_count:,} more {self.population} images with no further error."
        )


@dataclass(frozen=True)
class TypeRecall:
    defect_type: str | None
    recall: Rate  # reviewed or rejected
    rejected_count: int
    named_count: int  # caught, and given this type by the model


def check_rates(
    evaluations: Mapping[str, Evaluation], decision: DecisionSettings
) -> list[RateCheck]:
    """Returns a check for each rate and each source in `evaluations` that has images for it.

    A rate that no source measures gets one check, with a total of 0.
    """
    follows_escape_rate = decision.escape_rate is not None and not decision.review_threshold
    review_limit = None if follows_escape_rate else decision.review_rate
    definitions: tuple[tuple[str, tuple[Outcome, ...], str, float | None], ...] = (
        ("false rejects", ("false reject",), "reject_rate", decision.reject_rate),
        (
            "false rejects and reviews",
            ("false reject", "false review"),
            "review_rate",
            review_limit,
        ),
        ("escapes", ("escape",), "escape_rate", decision.escape_rate),
    )
    checks = []
    for name, outcomes, setting, limit in definitions:
        population = "defective" if "escape" in outcomes else "good"
        candidates = [
            RateCheck(
                name, population, source, e.compute_rate(*outcomes), f"decision.{setting}", limit
            )
            for source, e in evaluations.items()
        ]
        checks += [check for check in candidates if check.rate.total] or candidates[:1]
    return checks


def combine_checks(checks: Sequence[RateCheck]) -> Status:
    """Every limit needs a source that supports it, and no source may exceed one."""
    if any(check.status == "exceeded" for check in checks):
        return "exceeded"
    limited = {check.setting for check in checks if check.status}
    supported = {check.setting for check in checks if check.status == "supported"}
    return "supported" if supported == limited else "inconclusive"


def compute_type_recalls(evaluation: Evaluation) -> list[TypeRecall]:
    """Returns one entry for each labelled defect type, with the lowest recall first."""
    groups: dict[str | None, list[ImageResult]] = defaultdict(list)
    for image in evaluation.list_evidence(defective=True):
        groups[image.sample.defect_type].append(image)
    recalls = [
        TypeRecall(
            defect_type,
            Rate(sum(image.verdict != "pass" for image in images), len(images)),
            sum(image.verdict == "reject" for image in images),
            sum(i.verdict != "pass" and i.defect_type == defect_type for i in images),
        )
        for defect_type, images in groups.items()
    ]
    return sorted(recalls, key=lambda entry: (entry.recall.value, entry.defect_type or ""))
