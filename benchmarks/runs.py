"""One training and evaluation run of the accuracy benchmarks, with its costly steps cached."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.features import load_cached_images, read_cached_metadata
from faultline import Inspector, Runtime
from faultline.datasets.layouts import find_categories
from faultline.evaluation.evaluate import evaluate_inspections
from faultline.hashing import compute_sha256, hash_values
from faultline.inspection.training import train_inspector
from faultline.models.encoder import EncodedImage, EncoderSpec
from faultline.models.methods import Method
from faultline.models.training_data import TrainingResult

_train_head, _load_head = Method.train_head, Method.load_head


class MemoisedHead(torch.nn.Module):
    """Runs that differ only in their labelled defects share the unsupervised errors."""

    def __init__(self, head, errors):
        super().__init__()
        self.head, self.errors = head, errors

    def forward(self, features):
        key = compute_sha256(features[..., :8].cpu().numpy().tobytes())
        if key not in self.errors:
            self.errors[key] = self.head(features)
        return self.errors[key]


class Run:
    """The unsupervised model of `good_samples`. Its weights are cached in `directory`."""

    def __init__(self, good_samples, recipe, runtime, directory):
        self.recipe, self.runtime, self.directory = recipe, runtime, directory
        samples = sorted(good_samples, key=lambda sample: read_cached_metadata(sample.file).digest)
        metadata = [read_cached_metadata(sample.file) for sample in samples]
        self.encoding = EncoderSpec.from_recipe(recipe, metadata)
        self.good_images = self.load_images(samples)
        key = hash_values(asdict(recipe), self.encoding.key, [item.digest for item in metadata])
        self.result_path, self.errors = Path(directory) / f"{key}.pt", {}

    def load_images(self, samples, disturb=None):
        files = [sample.file for sample in samples]
        return load_cached_images(files, self.encoding, self.runtime, self.directory, disturb)

    def train_model(self, defects=()):
        def train_head(method, training_data):
            if not self.result_path.exists():
                torch.save(asdict(_train_head(method, training_data)), self.result_path)
            return TrainingResult(**torch.load(self.result_path, weights_only=False))

        def load_head(*arguments):
            return MemoisedHead(_load_head(*arguments), self.errors)

        with patch.multiple(Method, train_head=train_head, load_head=load_head):
            trained = train_inspector(
                self.good_images, self.recipe, self.encoding, self.runtime, defects=defects
            )
            engine = "cuda" if self.runtime.device == "cuda" else "torch"
            inspector = Inspector(trained.card, trained.tensors, Runtime(engine))
            inspector._head  # noqa: B018  loads the head while it is patched
        return inspector

    def evaluate_model(self, inspector, samples, disturb=None, pixels=True):
        inspections = (
            inspector.inspect_features(EncodedImage(i.features(), i.exposure), i.size, i.pixels)
            for i in self.load_images(samples, disturb)
        )
        return evaluate_inspections(zip(samples, inspections, strict=True), pixels)


def build_parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", nargs="+")
    parser.add_argument("--category", action="append", default=[])
    parser.add_argument("--config")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--cache", help="a directory that keeps features and models between runs")
    parser.add_argument("--log", type=Path, help="a file that gets each run as a line of JSON")
    return parser


def list_categories(arguments):
    categories = [category for data in arguments.data for category in find_categories(data)]
    return [c for c in categories if not arguments.category or c.name in arguments.category]


def split_samples(category):
    """Returns the good training samples, and the test samples."""
    good = [s for s in category.samples if s.split == "train" and not s.defective]
    return good, [sample for sample in category.samples if sample.split == "test"]


def append_log(path, record):
    if path:
        with path.open("a") as log:
            print(json.dumps(record), file=log)


def compute_mean(records, key):
    values = [record[key] for record in records if record.get(key) is not None]
    return float(np.mean(values)) if values else None


def format_percent(fraction):
    return "" if fraction is None else f"{100 * fraction:.1f}"


def print_table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
