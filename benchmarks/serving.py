"""The server's memory under the heaviest uploads, and the cost of recording.

    python -m benchmarks.serving HOME CATEGORY IMAGE [--only PART]…

HOME is a local FAULTLINE_HOME with a champion for CATEGORY; the server runs on a copy of it.
IMAGE is a good part of that category. Memory is the sum of all processes' proportional set sizes.
"""

import argparse
import io
import math
import os
import select
import shutil
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote

import httpx
import psutil
from PIL import Image

from benchmarks.measure import measure_seconds, print_result
from faultline.config import ServeSettings
from faultline.images.limits import MAX_PIXELS
from faultline.inspection.regions import Region
from faultline.inspection.result import Inspection
from faultline.storage.recorder import Recorder
from faultline.storage.results import make_row
from tests.services import Faultline

CLIENT_COUNT = 64
MAX_REQUEST_BYTES = ServeSettings().max_megabytes * 2**20
ABORT_GIGABYTES = 6  # protects the machine if admission fails
PARTS = ("recording", "stalled", "large")


def measure_recording(directory):
    """`record_row` is all that a verdict waits for. Delivery runs meanwhile."""
    inspection = Inspection("reject", 2.0, [Region(1, 2, 3, 4, 5, 2.0)] * 5)
    seconds = []
    with Recorder(str(directory / "results")) as recorder:
        for index in range(2000):
            row = make_row(f"online:{index}", "washer", 1, "0" * 64, inspection)
            seconds.append(measure_seconds(recorder.record_row, row))
            time.sleep(0.002)
    percentiles = statistics.quantiles(seconds, n=100)
    times = (f"{1000 * percentiles[index]:.2f} ms" for index in (49, 98))
    print_result("recording a row: median, 99th percentile", *times)


def make_largest_image(path):
    """A valid BMP at the pixel limit, padded to the byte limit."""
    image = Image.open(path).convert("RGB")
    scale = math.sqrt(MAX_PIXELS / math.prod(image.size))
    buffer = io.BytesIO()
    size = [int(side * scale) for side in image.size]
    image.resize(size, Image.Resampling.NEAREST).save(buffer, "BMP")
    return buffer.getvalue().ljust(MAX_REQUEST_BYTES, b"\0")


def send_upload(server, path, content_length, body):
    """Returns the status and its delay. As curl does, it stops sending at an early response."""
    started_at, remaining = time.perf_counter(), memoryview(body)
    with closing(server.start_upload(path, content_length)) as connection:
        sockets = [connection.sock]
        while remaining and not select.select(sockets, sockets, [], 60)[0]:
            remaining = remaining[connection.sock.send(remaining[: 2**20]) :]
        return connection.getresponse().status, time.perf_counter() - started_at


def measure_gigabytes(server):
    total_bytes = 0
    for process in server.list_processes():
        with suppress(psutil.Error):
            total_bytes += process.memory_full_info().pss
    if total_bytes > ABORT_GIGABYTES * 1e9:
        server.kill()
        raise MemoryError(f"The server used more than {ABORT_GIGABYTES} GB.")
    return total_bytes / 1e9


def measure_uploads(name, server, path, ordinary_image, content_length, body):
    """64 uploads at once, while one more client sends an ordinary image twice a second."""
    peak_gigabytes, ordinary_requests = 0, []
    with ThreadPoolExecutor(2 * CLIENT_COUNT) as pool:
        uploads = [
            pool.submit(send_upload, server, path, content_length, body)
            for _ in range(CLIENT_COUNT)
        ]
        while wait(uploads, 0).not_done:
            ordinary_requests.append(
                pool.submit(send_upload, server, path, len(ordinary_image), ordinary_image)
            )
            for _ in range(5):
                peak_gigabytes = max(peak_gigabytes, measure_gigabytes(server))
                time.sleep(0.1)
    for _ in range(30):  # images are recorded after the response
        peak_gigabytes = max(peak_gigabytes, measure_gigabytes(server))
        time.sleep(0.1)
    print_result(
        name,
        f"{peak_gigabytes:.2f} GB",
        summarize_responses(uploads),
        f"ordinary: {summarize_responses(ordinary_requests)}",
    )


def summarize_responses(futures):
    responses = [future.result() for future in futures]
    return ", ".join(
        f"{count} × {status} in "
        f"{statistics.median(seconds for code, seconds in responses if code == status):.2f} s"
        for status, count in sorted(Counter(code for code, _ in responses).items())
    )


def measure_admission(directory, arguments, parts):
    home = shutil.copytree(arguments.home, directory / "home", ignore=lambda *_: ["features"])
    path, image = (
        f"/v1/categories/{quote(arguments.category)}/inspect",
        arguments.image.read_bytes(),
    )
    with Faultline(directory / "log", {"FAULTLINE_HOME": str(home)}) as server:
        httpx.post(server.url + path, content=image, timeout=60).raise_for_status()
        print_result("idle server", f"{measure_gigabytes(server):.2f} GB")
        if "stalled" in parts:
            measure_uploads("64 stalled uploads", server, path, image, 10 * 2**20, bytes(1000))
        if "large" in parts:
            body = make_largest_image(arguments.image)
            measure_uploads("64 uploads at the size limit", server, path, image, len(body), body)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("home", type=Path)
    parser.add_argument("category")
    parser.add_argument("image", type=Path)
    parser.add_argument("--only", action="append", choices=PARTS)
    arguments = parser.parse_args()
    parts = set(arguments.only or PARTS)
    with tempfile.TemporaryDirectory() as directory:
        os.environ["XDG_STATE_HOME"] = directory
        if "recording" in parts:
            measure_recording(Path(directory))
        if parts - {"recording"}:
            measure_admission(Path(directory), arguments, parts)


if __name__ == "__main__":
    main()
