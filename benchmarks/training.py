"""`train` and `check` against a loop over `fit`, each in a new process and a new home.

python -m benchmarks.training [--categories 40] [--images 20] [--config fast]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import measure_command, print_result, run_cli
from faultline import filesystem
from faultline.datasets.synthetic import draw_part
from faultline.images.decode import to_jpeg

_FIT_SCRIPT = """
import pathlib, sys, faultline
from faultline.config import load_config
recipe = load_config(sys.argv[2]).get_recipe()
for directory in pathlib.Path(sys.argv[1]).iterdir():
    faultline.fit(directory, recipe).save(f"{sys.argv[3]}/{directory.name}")
print("null")
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--categories", type=int, default=1)
    parser.add_argument("--images", type=int, default=20)
    parser.add_argument("--config", default="fast")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for category in range(arguments.categories):
            for index in range(arguments.images):
                pixels, _ = draw_part("demo-washer", f"{root.name}-{category}-{index}")
                filesystem.write_bytes(f"{root}/data/part{category}/{index}.jpg", to_jpeg(pixels))
        fit_command = [sys.executable, "-c", _FIT_SCRIPT, root / "data", arguments.config, root]
        print_result("fit", measure_command(fit_command))
        for command in ("train", "check"):
            job = run_cli(root / command, command, root / "data", "--config", arguments.config)
            print_result(command, job)


if __name__ == "__main__":
    main()
