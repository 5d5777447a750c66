"""Time and memory at a typical input size, and at ten times it."""

import os
import shutil
import sys
from datetime import UTC, date, datetime, timedelta

import cv2
import httpx
import numpy as np

from benchmarks.measure import measure_command, print_result, run_cli, time_interleaved
from faultline import filesystem
from faultline.hashing import compute_sha256
from faultline.inspection.result import Inspection
from faultline.storage import results
from tests.services import Faultline

_DETECT_DEFECT_SCRIPT = """
import json, sys, time, faultline
inspector = faultline.fit(f"{sys.argv[1]}/good", views={"smallest_defect": 20})
inspector.warm_up()
start_time = time.perf_counter()
defective, good = (inspector.inspect(f"{sys.argv[1]}/{name}.jpg") for name in ("defective", "new"))
seconds = (time.perf_counter() - start_time) / 2
region = defective.regions[0]
print(json.dumps([seconds, defective.score, good.score, region.x, region.y]))
"""


def measure_image_scaling(bench):
    """Training images, with the fast preset."""
    good, root = bench.list_images("train/good/*"), bench.work / "image_scaling"
    shutil.rmtree(root, ignore_errors=True)
    for count in (100, 1000):
        for n in range(count):  # a trailing byte or two makes each a new image to the cache
            data = good[n % len(good)].read_bytes() + str(n).encode()
            filesystem.write_bytes(f"{root}/{count}/{n}.jpg", data, durable=False)
        measurement = run_cli(root / f"home{count}", "train", root / str(count), "--config=fast")
        print_result(f"train on {count} images", measurement)


def measure_megapixel_scaling(bench):
    """A dark 20-pixel spot on synthetic cloth, learned from four frames."""
    root = bench.work / "cloth"
    (root / "good").mkdir(parents=True, exist_ok=True)
    for width, height in ((2530, 632), (8000, 2000)):
        x, y = width * 5 // 7, height // 3
        for seed, name in enumerate(["good/0", "good/1", "good/2", "good/3", "new", "defective"]):
            noise = np.random.default_rng(seed).normal(128, 60, (height, width))
            cloth = cv2.GaussianBlur(noise, (0, 0), 2).astype(np.uint8)
            if name == "defective":
                cv2.circle(cloth, (x, y), 10, 40, -1)
            cv2.imwrite(root / f"{name}.jpg", cloth)
        measurement = measure_command([sys.executable, "-c", _DETECT_DEFECT_SCRIPT, root])
        seconds, defective, good, *corner = measurement.result
        description = (
            f"the spot at {x, y} scores {defective:.1f}, boxed from {corner}; good, {good:.1f}"
        )
        print_result(
            f"{width}×{height}: fit, then one frame", measurement, f"{seconds:.1f} s", description
        )


def measure_resume(bench):
    """An archive whose files are all done, and the console over its rows.

    The files are empty and their rows are synthetic: a resumed run reads no image.
    """
    root = bench.work / "resumed"
    for count in (100_000, 1_000_000):
        shutil.rmtree(root, ignore_errors=True)
        home = bench.make_separate_home(root)
        for days_ago in range(25):
            day = date.today() - timedelta(days_ago)
            directory = root / "archive" / bench.category / str(day)
            directory.mkdir(parents=True)
            for n in range(count // 25):
                os.mknod(f"{directory}/{n}.jpg")
            rows = (
                _make_row(file, bench.category, day)
                for file in filesystem.walk_files(str(directory))
            )
            results.append_rows(f"{root}/out", rows)
        pattern = "--set=archive.pattern={category}/{date}"
        measurement = run_cli(home, "score", root / "archive", f"--out={root}/out", pattern)
        assert measurement.result["already_done"] == count
        print_result(f"resume {count:,} files", measurement)
    with (
        Faultline(root / "log", {"FAULTLINE_HOME": str(home)}) as server,
        httpx.Client(base_url=server.url, timeout=120) as client,
    ):
        pages = {
            page: lambda _, page=page: client.get(page).raise_for_status()
            for page in ("/", "/review")
        }
        for page, seconds in time_interleaved(pages, range(6)).items():
            print_result(f"the console's {page} over {count:,} rows", f"{seconds:.2f} s")
    shutil.rmtree(root)


def _make_row(file, category, day):
    score = hash(file.uri) % 1000 / 980
    inspection = Inspection("reject" if score >= 1 else "pass", score)
    taken_at = datetime.combine(day, datetime.min.time(), UTC)
    row = results.make_row(file.uri, category, 1, compute_sha256(file.uri.encode()), inspection)
    return row | {"stamp": file.version_token, "taken_at": taken_at, "day": day}
