"""anomalib's models, trained and evaluated on the same files and with the same metrics."""

import tempfile
from pathlib import Path

import torch

from faultline.evaluation.evaluate import evaluate_inspections
from faultline.images.decode import decode_image
from faultline.inspection.result import Inspection
from faultline.telemetry import disable_telemetry

PEERS = {
    "PatchCore": ("Patchcore", {}),
    "PatchCore, 1% coreset": ("Patchcore", {"coreset_sampling_ratio": 0.01}),
    "Dinomaly": ("Dinomaly", {}),  # needs a GPU
}


def evaluate_peer(name, good_samples, test_samples, seed):
    """Returns the metrics that need no threshold."""
    disable_telemetry()
    import anomalib.models
    from anomalib.data import Folder
    from anomalib.engine import Engine

    torch.manual_seed(seed)
    class_name, options = PEERS[name]
    model = getattr(anomalib.models, class_name)(**options, post_processor=False, visualizer=False)
    with tempfile.TemporaryDirectory() as directory:
        good_directory = Path(directory) / "good"
        good_directory.mkdir()
        for index, sample in enumerate(good_samples):
            path = Path(sample.file.uri)
            (good_directory / f"{index}{path.suffix}").symlink_to(path)
        data = Folder(
            "good", good_directory, test_split_mode="none", val_split_mode="none", num_workers=0
        )
        data.setup("fit")
        engine = Engine(default_root_dir=directory, limit_val_batches=0, enable_progress_bar=False)
        engine.fit(model, train_dataloaders=data.train_dataloader())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.to(device).eval()

    @torch.no_grad()
    def inspect_sample(sample):
        decoded = decode_image(sample.file.uri)
        output = model(torch.tensor(decoded.pixels, device=device).permute(2, 0, 1)[None] / 255)
        score_map = output.anomaly_map.squeeze().cpu().numpy()
        score = output.pred_score.item()
        return sample, Inspection("review", score, size=decoded.size, get_score_map=score_map.view)

    metrics = evaluate_inspections(map(inspect_sample, test_samples)).metrics
    return {key: metrics[key] for key in ("image_auroc", "pixel_auroc", "pro")}
