"""Faultline beside anomalib, whose models each get their fastest form.

That is anomalib's own OpenVINO export at a fixed shape, fed by OpenCV. anomalib's inferencer is
slower, because it turns the full-size image into floats first.
"""

import sys
from contextlib import redirect_stdout

import cv2
import numpy as np

import faultline
from benchmarks.measure import measure_command, print_result, time_interleaved
from faultline.config import load_config

_SIDES = {"Patchcore": 256, "Dinomaly": 448, "EfficientAd": 256}
_FIT_PATCHCORE = """
import sys
from anomalib.data import Folder
from anomalib.engine import Engine
from anomalib.models import Patchcore
data = Folder("good", sys.argv[1], test_split_mode="none", val_split_mode="none", num_workers=0)
engine = Engine(default_root_dir=sys.argv[2], limit_val_batches=0, enable_progress_bar=False)
data.setup("fit")
engine.fit(Patchcore(), train_dataloaders=data.train_dataloader())
"""


def measure_latency(bench):
    """From file to score."""
    good = bench.list_images("train/good/*")
    fast = faultline.fit(good[:16], load_config("fast").get_recipe(""))
    candidates = {"default": faultline.load(bench.work / "champion").inspect, "fast": fast.inspect}
    candidates |= {name: _load_peer(name, bench.work, len(good)) for name in _SIDES}
    for kind in ("jpg", "png"):
        paths = [str(bench.work / f"{n}.{kind}") for n in range(16)]
        for path, source in zip(paths, bench.make_archive(16), strict=True):
            cv2.imwrite(path, cv2.imread(source))
        durations = time_interleaved(candidates, paths)
        pairs = ("default", "Patchcore"), ("default", "Dinomaly"), ("fast", "EfficientAd")
        for ours, peer in pairs:
            times = (f"{1000 * durations[name]:.0f} ms" for name in (ours, peer))
            print_result(
                f"{kind}: {ours}, {peer}", *times, f"{durations[peer] / durations[ours]:.2f}×"
            )


def measure_fit(bench):
    """Whole processes, with their imports. PatchCore is stopped once it has taken 10 times ours."""
    good = (bench.data / bench.category / "train/good").resolve()
    ours = measure_command(
        [sys.executable, "-c", "import sys, faultline; faultline.fit(sys.argv[1])", good]
    )
    command = [sys.executable, "-c", _FIT_PATCHCORE, good, bench.work / "anomalib"]
    peer = measure_command(command, timeout=10 * ours.seconds)
    ratio = f"{peer.seconds / ours.seconds:.1f}×" if peer else "over 10×"
    print_result(f"fit on {bench.category}, Patchcore", ours, peer or "stopped", ratio)


def _load_peer(name, work, images):
    import openvino

    side, root = _SIDES[name], work / f"{name}-{images}"
    if not any(root.rglob("*.xml")):
        with redirect_stdout(sys.stderr):
            _build_untrained(name, images).to_openvino(root, input_size=(side, side))
    core = openvino.Core()
    model = core.read_model(next(root.rglob("*.xml")))
    model.reshape([1, 3, side, side])
    request = core.compile_model(model, "CPU").create_infer_request()

    def score_image(path):
        small = cv2.resize(cv2.imread(path, cv2.IMREAD_COLOR_RGB), (side, side))
        inputs = small.transpose(2, 0, 1)[None] / np.float32(255)
        return request.infer([inputs], share_outputs=True)["pred_score"].item()

    return score_image


def _build_untrained(name, images):
    """A network's time depends on its sizes, and not on what it learned."""
    import anomalib.models
    import torch

    model = getattr(anomalib.models, name)()
    if name == "Patchcore":  # its default coreset: a tenth of 32×32 patches from each image
        model.model.memory_bank = torch.rand(images * 1024 // 10, 1536)
    return model
