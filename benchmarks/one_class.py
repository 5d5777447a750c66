"""OCFormer's protocol: one class against the rest, on a train/<class>, test/<class> tree.

    python -m benchmarks.one_class DATA [--config FILE] [--set KEY=VALUE]… [--seeds 5]

CIFAR-10, CIFAR-100, Fashion-MNIST and CelebA all fit that layout. Every class in train/ takes its
turn as the good one.
"""

import argparse
import tempfile
import time
from collections import defaultdict

import numpy as np
import torch

from benchmarks.features import facts_of, load_cached_images
from faultline import filesystem
from faultline.config import load_config
from faultline.datasets.samples import is_image
from faultline.evaluation.metrics import compute_auroc
from faultline.inspection.training import train_inspector
from faultline.models.encoder import EncoderSpec
from faultline.models.methods import METHODS


def list_classes(directory):
    found = defaultdict(list)
    for entry in sorted(e for e in filesystem.walk_files(directory) if is_image(e.uri)):
        found[entry.uri[len(directory) + 1 :].split("/")[0]].append(entry)
    return found


def score_two_nearest_neighbours(good, tests):
    """The baseline: the mean cosine distance to the two nearest good class tokens."""
    good, tests = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (good, tests))
    return 1 - np.partition(tests @ good.T, -2, axis=1)[:, -2:].mean(axis=1)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data")
    parser.add_argument("--config", default="ocformer")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--classifier", action="append", help="default: mlp, svm and kde")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--cache", help="a directory that keeps features between runs")
    args = parser.parse_args()
    root, config = filesystem.normalize_uri(args.data), load_config(args.config, args.set)
    training, testing = list_classes(f"{root}/train"), list_classes(f"{root}/test")
    labels = np.array([name for name, entries in testing.items() for _ in entries])

    with tempfile.TemporaryDirectory() as scratch:
        encoding = EncoderSpec.from_recipe(
            config.get_recipe(""), [facts_of(e[0]) for e in training.values()]
        )

        def load_images(entries):
            return load_cached_images(
                entries, encoding, config.runtime, filesystem.normalize_uri(args.cache or scratch)
            )

        def stack_tokens(found):
            return np.stack([image.features().ravel() for image in found]).astype(np.float32)

        tests = stack_tokens(
            load_images([entry for entries in testing.values() for entry in entries])
        )
        good = {name: load_images(entries) for name, entries in training.items()}
        baseline = [
            compute_auroc(
                score_two_nearest_neighbours(stack_tokens(good[name]), tests), labels != name
            )
            for name in good
        ]
        print("| classifier | mean AUROC | seconds to train a class |\n| --- | --- | --- |")
        print(f"| two nearest neighbours | {100 * np.mean(baseline):.2f} | |")

        for classifier in args.classifier or ("mlp", "svm", "kde"):
            means, seconds = [], []
            for seed in range(args.seeds):
                chosen = [*args.set, f"ocformer.classifier={classifier}", f"training.seed={seed}"]
                recipe, areas = load_config(args.config, chosen).get_recipe(""), []
                for name in good:
                    started = time.perf_counter()
                    inspector = train_inspector(good[name], recipe, encoding, config.runtime)
                    seconds.append(time.perf_counter() - started)
                    # A score rises with the head's output, so the head alone gives the same AUROC.
                    head = METHODS[recipe.method].load_head(recipe, encoding, inspector.weights)
                    areas.append(
                        compute_auroc(head(torch.from_numpy(tests)).numpy(), labels != name)
                    )
                means.append(100 * np.mean(areas))
            area = f"{np.mean(means):.2f} ± {np.std(means):.2f}"
            print(f"| {classifier} | {area} | {np.median(seconds):.1f} |", flush=True)


if __name__ == "__main__":
    main()
