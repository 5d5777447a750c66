"""What labelled defects add: each draw moves some from the test set into training.

    python -m benchmarks.labelled_defects DATA… [--draws 3] [--experiment NAME]…

Each AUROC is of the remaining defects, before and after. Shots whose names match --shot-pattern
with the same captured group show one physical defect, and stay on one side.
"""

import re
import tempfile
from collections import defaultdict
from functools import partial

import numpy as np

from benchmarks import runs
from faultline import filesystem
from faultline.config import load_config
from faultline.datasets.masks import read_mask
from faultline.evaluation.metrics import compute_auroc
from faultline.inspection.training import LabelledDefect

EXPERIMENTS = ("masks", "image labels", "one type", "naming")
DEFECT_COUNT = 10
DEFECTS_PER_TYPE = 5
MAX_SHOT_GAP = 500  # shots of one type whose captured numbers are this close are one defect


def draw_defects(experiment, defects, draw, shot_pattern):
    """Returns the labelled and the remaining defects, or None if the category does not suit."""
    shuffled = [defects[index] for index in np.random.default_rng(draw).permutation(len(defects))]
    types = sorted({sample.defect_type or "" for sample in defects})
    by_type = [[s for s in shuffled if (s.defect_type or "") == name] for name in types]
    if experiment == "masks" and not all(sample.mask for sample in defects):
        return None
    if experiment in ("one type", "naming") and len(types) < 2:
        return None
    labelled, excluded = shuffled[:DEFECT_COUNT], []
    if experiment == "one type":
        excluded = by_type[draw % len(types)]
        labelled = excluded[:DEFECT_COUNT]
    elif experiment == "naming":
        labelled = [sample for samples in by_type for sample in samples[:DEFECTS_PER_TYPE]]

    def is_same_defect(first, second):
        matches = [re.search(shot_pattern, sample.file.uri) for sample in (first, second)]
        if not all(matches) or first.defect_type != second.defect_type:
            return first == second
        return abs(int(matches[0][1]) - int(matches[1][1])) <= MAX_SHOT_GAP

    return labelled, [
        sample
        for sample in defects
        if sample not in excluded and not any(is_same_defect(sample, other) for other in labelled)
    ]


def evaluate_draw(run, baseline, experiment, labelled, samples):
    has_masks = experiment != "image labels"
    defects = [
        LabelledDefect(
            image,
            sample.defect_type if has_masks else None,
            partial(read_mask, sample, image.size) if has_masks else lambda: None,
        )
        for sample, image in zip(labelled, run.load_images(labelled), strict=True)
    ]
    inspector = run.train_model(defects)
    after = run.evaluate_model(inspector, samples, pixels=False).images
    before = [baseline[sample] for sample in samples]
    labels = [sample.defective for sample in samples]
    caught = [image for image in after if image.sample.defective and image.verdict != "pass"]
    record = {"gain": float(inspector.tensors["classifier.gain"])}
    for name, images in (("before", before), ("after", after)):
        outcomes = [image.outcome for image in images]
        record[f"auroc_{name}"] = compute_auroc([image.score for image in images], labels)
        record[f"escapes_{name}"] = outcomes.count("escape") / sum(labels)
        record[f"false_rejects_{name}"] = outcomes.count("false reject") / labels.count(False)
    if experiment in ("naming", "one type") and caught:
        # Of the other types, the right answer is no name.
        expected = [i.sample.defect_type if experiment == "naming" else None for i in caught]
        record["named"] = np.mean(
            [i.defect_type == e for i, e in zip(caught, expected, strict=True)]
        )
    return record


def main():
    parser = runs.build_parser(__doc__)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--experiment", action="append", choices=EXPERIMENTS)
    parser.add_argument("--shot-pattern", default=r"_num_(\d+)")
    arguments = parser.parse_args()
    config = load_config(arguments.config, arguments.set)
    results = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = filesystem.normalize_uri(arguments.cache or temporary_directory)
        for category in runs.list_categories(arguments):
            good, tests = runs.split_samples(category)
            run = runs.Run(good, config.get_recipe(category.name), config.runtime, directory)
            images = run.evaluate_model(run.train_model(), tests, pixels=False).images
            baseline = {image.sample: image for image in images}
            defects = [sample for sample in tests if sample.defective]
            for experiment in arguments.experiment or EXPERIMENTS:
                for draw in range(arguments.draws):
                    if split := draw_defects(experiment, defects, draw, arguments.shot_pattern):
                        samples = [s for s in tests if not s.defective] + split[1]
                        record = evaluate_draw(run, baseline, experiment, split[0], samples)
                        results[experiment][category.name].append(record)
                        run_name = {"experiment": experiment, "category": category.name}
                        runs.append_log(arguments.log, run_name | record)
    keys = [f"{m}_{t}" for m in ("auroc", "escapes", "false_rejects") for t in ("before", "after")]
    keys.append("named")
    for experiment, records in results.items():
        means = {name: {k: runs.compute_mean(r, k) for k in keys} for name, r in records.items()}
        means["mean"] = {key: runs.compute_mean(means.values(), key) for key in keys}
        rows = [[name, *map(runs.format_percent, mean.values())] for name, mean in means.items()]
        runs.print_table([experiment, *keys], rows)
        print()


if __name__ == "__main__":
    main()
