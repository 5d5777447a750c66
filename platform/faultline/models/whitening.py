"""Whitening of backbone features, so that a rare direction counts as much as a common one."""

import torch
from torch import Tensor

_SHRINKAGE = 0.1  # of the mean variance, added to each, so that noise is not amplified


def fit_whitening(covariance: Tensor) -> Tensor:
    """Returns the principal components as columns, largest first, for a mean variance of 1."""
    variances, components = (values.flip(-1) for values in torch.linalg.eigh(covariance))
    variances = variances.clamp(min=1e-12)
    gains = 1 / (variances + _SHRINKAGE * variances.mean())
    return components * (gains / (gains * variances).mean()).sqrt()
