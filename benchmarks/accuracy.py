"""Accuracy and ablations on any data set that `faultline train` reads.

    python -m benchmarks.accuracy DATA… [--variant NAME]… [--seeds 3] [--config FILE]

A variant is one of VARIANTS, one of anomalib's PEERS, or settings such as "mrft.width=64".
"""

import tempfile
from collections import defaultdict

import cv2
import numpy as np

from benchmarks import runs
from benchmarks.peer_accuracy import PEERS, evaluate_peer
from faultline import filesystem
from faultline.config import load_config
from faultline.images.decode import decode_image

# Beside settings, a variant may hold images=N (train on N good images), dirty=F (a fraction F of
# the good set is defective images, which leave the test set) and disturb=NAME.
CONDITIONS = ("images", "dirty", "disturb")
VARIANTS = {
    "default": "",
    "no MRFT": "mrft.weight=0",
    "no layout term": "mrft.layout_weight=0",
    "no hue term": "mrft.hue_weight=0",
    "no part window": "views.part_window=false",
    "one view": "views.size=99",
    "layer 7": "backbone.layers=[7]",
    "16 images": "images=16",
    "4 images": "images=4",
    "1 image": "images=1",
    "5% defective": "dirty=0.05",
    "10% darker": "disturb=darker",
    "10% brighter": "disturb=brighter",
    "shifted 4 pixels": "disturb=shifted",
    "hue shifted 20°": "disturb=hue",
}
METRICS = ("image_auroc", "pixel_auroc", "pro", "escape_rate")
COUNTS = ("good", "good_rejected", "good_flagged", "set_aside")


def darken_image(uri):
    return cv2.convertScaleAbs(decode_image(uri).pixels, alpha=0.9)


def brighten_image(uri):
    return cv2.convertScaleAbs(decode_image(uri).pixels, alpha=1.1)


def shift_image(uri):
    return cv2.copyMakeBorder(decode_image(uri).pixels[:-4, :-4], 4, 0, 4, 0, cv2.BORDER_REPLICATE)


def shift_hue(uri):
    hsv = cv2.cvtColor(decode_image(uri).pixels / np.float32(255), cv2.COLOR_RGB2HSV)
    hsv[..., 0] = (hsv[..., 0] + 20) % 360
    return cv2.convertScaleAbs(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB), alpha=255)


DISTURBANCES = {
    "darker": darken_image,
    "brighter": brighten_image,
    "shifted": shift_image,
    "hue": shift_hue,
}


def evaluate_variant(category, variant, seed, arguments, directory):
    good, tests = runs.split_samples(category)
    if variant in PEERS:
        return evaluate_peer(variant, good, tests, seed)
    words = VARIANTS.get(variant, variant).split()
    conditions = dict(word.split("=") for word in words if word.partition("=")[0] in CONDITIONS)
    settings = [word for word in words if word.partition("=")[0] not in CONDITIONS]
    config = load_config(arguments.config, [*arguments.set, *settings, f"training.seed={seed}"])
    rng = np.random.default_rng(seed)
    if "images" in conditions:
        good = [good[index] for index in rng.permutation(len(good))[: int(conditions["images"])]]
    defective = [sample for sample in tests if sample.defective]
    mislabelled_count = round(float(conditions.get("dirty", 0)) * len(good))
    mislabelled = [
        defective[index] for index in rng.permutation(len(defective))[:mislabelled_count]
    ]

    run = runs.Run(good + mislabelled, config.get_recipe(category.name), config.runtime, directory)
    inspector = run.train_model()
    evaluation = run.evaluate_model(
        inspector,
        [sample for sample in tests if sample not in mislabelled],
        DISTURBANCES.get(conditions.get("disturb")),
    )
    verdicts = [image.verdict for image in evaluation.list_evidence(defective=False)]
    return evaluation.metrics | {
        "good": len(verdicts),
        "good_rejected": verdicts.count("reject"),
        "good_flagged": len(verdicts) - verdicts.count("pass"),
        "set_aside": len(inspector.card.set_aside),
    }


def print_results(variant, results):
    means = {
        name: {key: runs.compute_mean(records, key) for key in (*METRICS, *COUNTS)}
        for name, records in results.items()
    }
    total = {key: runs.compute_mean(means.values(), key) for key in METRICS}
    total |= {key: sum(mean[key] or 0 for mean in means.values()) for key in COUNTS}
    rows = [
        [
            name,
            *(runs.format_percent(mean[key]) for key in METRICS),
            *(f"{mean[key]:.3g}" if mean["good"] else "" for key in COUNTS),
        ]
        for name, mean in (means | {"all": total}).items()
    ]
    runs.print_table([variant, *METRICS, *COUNTS], rows)
    print(flush=True)


def main():
    parser = runs.build_parser(__doc__)
    parser.add_argument("--variant", action="append", help="default: all of VARIANTS")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    categories = runs.list_categories(arguments)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = filesystem.normalize_uri(arguments.cache or temporary_directory)
        for variant in arguments.variant or VARIANTS:
            results = defaultdict(list)
            for seed in range(arguments.seeds):
                for category in categories:
                    result = evaluate_variant(category, variant, seed, arguments, directory)
                    results[category.name].append(result)
                    run_name = {"variant": variant, "category": category.name, "seed": seed}
                    runs.append_log(arguments.log, run_name | result)
            print_results(variant, results)


if __name__ == "__main__":
    main()
