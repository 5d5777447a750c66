"""A linear classifier of tokens, which amplifies errors that resemble a labelled defect.

It only multiplies the method's errors by at least 1, so an unlabelled defect type keeps its error.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from faultline.models.runtime import Array

_WEIGHT_DECAY = 0.05
_NEGATIVE_WEIGHT = 10.0  # of all good tokens, where all defective tokens have 1
_MAX_ITERATIONS = 20


class AmplifiedHead(nn.Module):
    """Its state has the names of a model's tensors. Without a classifier, it is `head` alone."""

    def __init__(self, head: nn.Module, tensors: Mapping[str, Array]) -> None:
        super().__init__()
        self.head = head
        self.classifier = nn.ParameterDict(
            {
                name.removeprefix("classifier."): nn.Parameter(torch.tensor(value), False)
                for name, value in tensors.items()
                if name.startswith("classifier.")
            }
        )

    def forward(self, features: Tensor) -> Tensor:
        if not self.classifier:
            return self.head(features)
        evidence = compute_evidence(features, self.classifier["weight"], self.classifier["bias"])
        return self.head(features) * (1 + self.classifier["gain"] * evidence)


def compute_evidence(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Returns about 0 for a good token, and the highest output's logit for a defective one."""
    return F.softplus((features @ weight + bias).amax(-1))


def fit_logistic_regression(
    positives: Tensor, membership: Tensor, negatives: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the weight and bias of one output for each column of `membership`.

    `membership` is (positives, outputs), and 1 where a token is a positive of that output.
    """
    weight = positives.new_zeros(positives.shape[1], membership.shape[1]).requires_grad_()
    bias = positives.new_full(membership.shape[1:], -2.0).requires_grad_()
    positive_weights = membership / membership.sum(0).clamp(min=1)
    optimiser = torch.optim.LBFGS(
        [weight, bias], max_iter=_MAX_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimiser.zero_grad()
        loss = (
            (positive_weights * F.softplus(-(positives @ weight + bias))).sum()
            + _NEGATIVE_WEIGHT * F.softplus(negatives @ weight + bias).mean(0).sum()
            + _WEIGHT_DECAY * weight.square().sum()
        )
        loss.backward()
        return loss

    with torch.enable_grad():
        optimiser.step(compute_loss)
    return weight.detach(), bias.detach()
