import numpy as np
import pytest

from faultline.images.metadata import read_metadata
from faultline.inspection.training import TrainingImage, train_inspector
from faultline.models import checkpoint
from faultline.models.mrft import denoising
from tests.helpers import make_image


def test_an_interrupted_fit_resumes_to_the_same_weights(washer, tmp_path, monkeypatch):
    recipe, encoding, runtime = washer.card.recipe, washer.card.encoding, washer.runtime
    images = []
    for n in range(8):
        pixels = encoding.decode_image(make_image(seed=n)).pixels
        ((features, exposure),) = encoding.encode_frames([pixels], runtime)
        images.append(
            TrainingImage(
                str(n),
                read_metadata(pixels).digest,
                (448, 448),
                exposure,
                features.copy,
                pixels.copy,
            )
        )
    whole = train_inspector(images, recipe, encoding, runtime)

    steps, corrupt_tokens = [], denoising._corrupt_tokens

    def stop_at_step_30(*arguments):
        steps.append(1)
        if len(steps) == 30:
            raise KeyboardInterrupt
        return corrupt_tokens(*arguments)

    monkeypatch.setattr(checkpoint, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(denoising, "_corrupt_tokens", stop_at_step_30)
    with pytest.raises(KeyboardInterrupt):
        train_inspector(images, recipe, encoding, runtime, str(tmp_path))
    resumed = train_inspector(images, recipe, encoding, runtime, str(tmp_path))
    assert len(steps) == len(whole.tensors["loss"]) + 1  # only the broken step is taken twice
    assert all(
        np.array_equal(value, resumed.tensors[name]) for name, value in whole.tensors.items()
    )
