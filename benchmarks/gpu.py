"""The CUDA path, from JPEG bytes to score. It needs only the core, and draws random weights.

    PYTHONPATH=platform python -m benchmarks.gpu [--peak-tflops 989] [--images 2048]

The baseline is the published recipe in eager float32, one image at a time.
"""

import argparse
import math
import tempfile
import time

import safetensors.torch
import timm
import torch

import faultline
from faultline import Inspector, Runtime
from faultline.datasets.synthetic import draw_part
from faultline.images.decode import to_jpeg

# configs/paper.yaml, which a machine without the config library cannot read.
PAPER = {
    "backbone": {"layers": [2, 5, 8]},
    "views": {"tokens": 784, "size": 14, "overlap": 9, "keep_aspect": False, "pooling": 1.0},
    "mrft": {"variant": "published", "members": 1, "width": 768, "heads": 8, "feed_forward": 4}
    | {"learning_rate": 0.0001, "jitter": 0.05, "swaps": 0, "memory": 0}
    | {"layer_weights": [0.4, 0.3, 0.3]},
    "maps": {"upsample": 16, "sigma": 1.5, "context": 0, "top_k": 100},
}


def count_backbone_flops(encoding):
    tokens, width = math.prod(encoding.views.window), encoding.backbone.width
    block = 24 * tokens * width**2 + 4 * tokens**2 * width
    return block * (encoding.layers[-1] + 1) * math.prod(encoding.views.count)


def time_scoring(score, images):
    """Images a second, peak gigabytes and the scores, after a warm-up that compiles."""
    list(score(images[:65]))
    if cuda := torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    scores = [inspection.score for inspection in score(images)]
    rate = len(images) / (time.perf_counter() - started)
    return rate, torch.cuda.max_memory_allocated() / 1e9 if cuda else math.nan, scores


def compare_runtimes(name, weights, images, args):
    def fit_model(settings):
        backbone = settings.get("backbone", {}) | {"name": name, "weights": weights}
        short = settings.get("mrft", {}) | {"steps": args.images}
        changed = settings | {"backbone": backbone, "mrft": short}
        return faultline.fit(images[:16], runtime=Runtime(args.engine), **changed)

    def with_runtime(model, runtime):
        return Inspector(model.card, model.tensors, runtime)

    paper = fit_model(PAPER)
    eager = with_runtime(paper, Runtime(args.engine, float32=True))
    baseline, memory, _ = time_scoring(lambda some: map(eager.inspect, some), images[:128])
    print(f"| {name} | baseline | {baseline:.1f} | 1× | {memory:.1f} | | |", flush=True)
    for geometry, model in (("published", paper), ("default", fit_model({}))):
        cpu = [
            i.score
            for i in with_runtime(model, Runtime("torch", float32=True)).inspect_many(images[:4])
        ]
        for compiled in (False, True):
            tuned = with_runtime(model, Runtime(args.engine, compile=compiled))
            rate, memory, scores = time_scoring(tuned.inspect_many, images)
            share = rate * count_backbone_flops(model.card.encoding) / (args.peak_tflops * 1e12)
            gap = max(abs(score / plain - 1) for score, plain in zip(scores, cpu, strict=False))
            print(
                f"| {name} | {geometry}{', compiled' * compiled} | {rate:.1f} "
                f"| {rate / baseline:.1f}× | {memory:.1f} | {share:.1%} | {gap:.2%} |",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--peak-tflops", type=float, default=989, help="dense bf16; an H100's")
    parser.add_argument("--images", type=int, default=2048)
    parser.add_argument("--size", action="append", choices=["small", "base"])
    parser.add_argument("--engine", default="cuda", help="'torch' tries this script on a CPU")
    args = parser.parse_args()
    drawn = [to_jpeg(draw_part("demo-washer", str(n))[0]) for n in range(min(32, args.images))]
    images = [drawn[n % len(drawn)] for n in range(args.images)]
    print("| backbone | recipe | images/s | speed-up | GB | of the peak | off the CPU's score |")
    for size in args.size or ("small", "base"):
        name = f"vit_{size}_patch16_dinov3.lvd1689m"
        with tempfile.NamedTemporaryFile(suffix=".safetensors") as weights:
            torch.manual_seed(0)
            safetensors.torch.save_file(timm.create_model(name).state_dict(), weights.name)
            compare_runtimes(name, weights.name, images, args)


if __name__ == "__main__":
    main()
