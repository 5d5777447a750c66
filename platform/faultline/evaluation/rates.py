"""Observed rates, with exact binomial confidence intervals."""

from bisect import bisect_left
from dataclasses import dataclass

CONFIDENCE = 0.95
_MAX_SAMPLE_SIZE = 10**12


@dataclass(frozen=True)
class Rate:
    count: int
    total: int

    @property
    def value(self) -> float | None:
        return self.count / self.total if self.total else None

    def compute_interval(self) -> tuple[float, float]:
        """Returns the two-sided Clopper-Pearson interval."""
        from scipy.special import betaincinv

        tail, others = (1 - CONFIDENCE) / 2, self.total - self.count
        low = betaincinv(self.count, others + 1, tail) if self.count else 0.0
        high = betaincinv(self.count + 1, others, 1 - tail) if others else 1.0
        return float(low), float(high)

    def compute_required_total(self, limit: float) -> int:
        """Returns the smallest total at which this count's interval ends at or below `limit`."""
        totals = range(self.count, _MAX_SAMPLE_SIZE)
        return self.count + bisect_left(
            totals, True, key=lambda total: Rate(self.count, total).compute_interval()[1] <= limit
        )
