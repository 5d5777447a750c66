import numpy as np
import pytest
import torch
from sklearn.neighbors import KernelDensity
from sklearn.svm import OneClassSVM

import faultline
from faultline.models.ocformer.network import Member
from faultline.models.ocformer.training import fit_kernels
from faultline.recipe import OcformerSettings
from tests.helpers import make_image


@pytest.mark.parametrize("classifier", ["mlp", "svm", "kde"])
def test_the_wrong_part_is_rejected_and_located(classifier, tmp_path):
    good = [make_image(seed=n) for n in range(12)]
    settings = {"classifier": classifier, "tokens": 36, "latent": 400}
    faultline.fit(good, method="ocformer", ocformer=settings).save(tmp_path)
    inspector = faultline.load(tmp_path)
    right, wrong = inspector.inspect(good[0]), inspector.inspect(make_image("board")[:, 64:448])
    assert right.verdict != "reject" and not right.regions and right.anomaly_map.shape == (448, 448)
    plain = faultline.load(tmp_path, runtime=faultline.Runtime("torch", float32=True))
    assert plain.inspect(good[0]).score == pytest.approx(right.score, rel=0.01)
    assert wrong.verdict == "reject" and wrong.regions
    assert wrong.anomaly_map.std() > 0 and wrong.anomaly_map.max() == pytest.approx(
        wrong.score, rel=0.02
    )


@pytest.mark.parametrize("classifier", ["svm", "kde"])
def test_stored_kernels_score_as_scikit_learn_does(classifier):
    torch.manual_seed(0)
    settings = OcformerSettings(classifier, latent=32)
    member, good, others = (
        Member(settings, 16).requires_grad_(False),
        torch.randn(60, 16),
        torch.randn(9, 16),
    )
    fit_kernels(member, good, settings)
    gamma, latents, queries = (
        float(member.gamma),
        member.compute_latent(good).numpy(),
        member.compute_latent(others).numpy(),
    )
    if classifier == "svm":
        expected = -np.log(OneClassSVM(gamma=gamma).fit(latents).score_samples(queries))
    else:
        expected = -KernelDensity(bandwidth=(2 * gamma) ** -0.5).fit(latents).score_samples(queries)
    assert np.ptp(member(others).numpy() - expected) < 0.01  # equal but for a constant
