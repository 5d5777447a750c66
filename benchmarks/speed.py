"""Speed and memory, beside anomalib and through every interface.

    python -m benchmarks.speed DATA --category NAME --work DIR [--only PART]…

DATA is a directory of categories in the MVTec AD layout. Run nothing else on the machine meanwhile.
ONEDNN_MAX_CPU_ISA=AVX2 caps the runtime at AVX2.
"""

import argparse
import os
from pathlib import Path

from benchmarks import growth, interfaces, peers
from benchmarks.measure import Bench, run_cli

PARTS = {
    "train": interfaces.measure_training,
    "one_image": peers.measure_latency,
    "fit": peers.measure_fit,
    "start": interfaces.measure_startup,
    "http": interfaces.measure_http,
    "score": interfaces.measure_scoring,
    "categories": interfaces.measure_category_scaling,
    "images": growth.measure_image_scaling,
    "megapixels": growth.measure_megapixel_scaling,
    "resume": growth.measure_resume,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--category", required=True)
    parser.add_argument("--work", type=Path, required=True, help="keeps models between runs")
    parser.add_argument("--only", action="append", choices=PARTS, help="train must come first")
    args = parser.parse_args()
    bench = Bench(args.data, args.category, args.work.absolute())

    from openvino import Core

    print(f"{Core().get_property('CPU', 'FULL_DEVICE_NAME')}, {os.cpu_count()} cores", flush=True)
    for name in args.only or PARTS:
        if name != "train":
            run_cli(bench.home, "export", bench.category, bench.work / "champion")
        PARTS[name](bench)


if __name__ == "__main__":
    main()
