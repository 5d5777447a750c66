"""The CUDA path. A machine that has only the core's libraries runs it with `--noconftest`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import faultline
from faultline import Inspector, Runtime
from faultline.datasets.synthetic import draw_part
from faultline.inspection.training import TrainingImage, train_inspector
from faultline.models import checkpoint
from faultline.models.mrft import denoising
from faultline.models.runtime import CUDA_BATCH

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

CPU = Runtime("torch", float32=True)
RECIPES = {
    "default": {},
    "tiled": {"views": {"smallest_defect": 6}, "mrft": {"steps": 40}},
    "ocformer": {"method": "ocformer", "ocformer": {"classifier": "kde"}},
}


def make_washers(name, count, defect=None):
    return [draw_part("demo-washer", f"{name}{n}", defect)[0] for n in range(count)]


def get_scores(inspections):
    return np.array([inspection.score for inspection in inspections])


@pytest.fixture(scope="module")
def good():
    return make_washers("train", 24)


@pytest.fixture(scope="module")
def tests():
    return make_washers("good", 4) + make_washers("bad", 4, "foreign body")


@pytest.fixture(scope="module")
def fitted(good):
    return faultline.fit(good)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_model_trained_on_a_gpu_keeps_its_scores_on_a_cpu(recipe, good, tests, tmp_path):
    larger = [[np.kron(p, np.ones((2, 1, 1), np.uint8)) for p in some] for some in (good, tests)]
    good, tests = larger if recipe == "tiled" else (good, tests)
    trained_root = faultline.fit(good, **RECIPES[recipe])
    assert trained_root.runtime.device == "cuda"
    assert (trained_root.card.encoding.tiles.count != (1, 1)) == (recipe == "tiled")
    trained_root.save(tmp_path)
    on_gpu = get_scores(trained_root.inspect_many(tests))
    on_cpu = get_scores(faultline.load(tmp_path, runtime=CPU).inspect_many(tests))
    np.testing.assert_allclose(on_gpu, on_cpu, rtol=0.02)
    assert on_gpu[4:].mean() > on_gpu[:4].max()


@pytest.mark.parametrize("compiled", [False, True])
def test_batches_and_threads_change_no_score_and_no_order(fitted, tests, compiled):
    inspector = Inspector(fitted.card, fitted.tensors, Runtime(compile=compiled))
    with ThreadPoolExecutor(4) as pool:
        alone = get_scores(pool.map(inspector.inspect, tests))
    repeats = 2 * CUDA_BATCH // len(tests) + 1
    *many, broken = inspector.inspect_many([*tests * repeats, b"no image"])
    assert broken.verdict == "error"
    np.testing.assert_allclose(get_scores(many), np.tile(alone, repeats), rtol=0.001)


def test_an_interrupted_fit_resumes_and_learns_from_marks(
    fitted, good, tests, tmp_path, monkeypatch
):
    recipe, encoding, runtime = fitted.card.recipe, fitted.card.encoding, fitted.runtime
    frames = [encoding.decode_image(image).pixels for image in [*good[:8], tests[-1]]]
    images = [
        TrainingImage(str(n), str(n), (448, 448), exposure, features.copy, frames[n].copy, n == 8)
        for n, (features, exposure) in enumerate(encoding.encode_frames(frames, runtime))
    ]
    steps, corrupt_tokens = [], denoising._corrupt_tokens

    def stop_at_step_10(*arguments):
        steps.append(1)
        if len(steps) == 10:
            raise KeyboardInterrupt
        return corrupt_tokens(*arguments)

    monkeypatch.setattr(checkpoint, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(denoising, "_corrupt_tokens", stop_at_step_10)
    with pytest.raises(KeyboardInterrupt):
        train_inspector(images, recipe, encoding, runtime, str(tmp_path))
    resumed = train_inspector(images, recipe, encoding, runtime, str(tmp_path))
    assert len(steps) == len(resumed.tensors["loss"]) + 1
    assert fitted.inspect(tests[-1]).verdict == "reject"
    assert resumed.inspect(tests[-1]).verdict == "pass"
