"""What each interface costs, against a plain loop over the Python calls."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx

import faultline
from benchmarks.measure import measure_seconds, print_result, run_cli, time_interleaved
from faultline import filesystem
from tests.services import S3, Faultline


def measure_training(bench):
    """Trains every category twice. The other parts use these champions."""
    shutil.rmtree(bench.home, ignore_errors=True)
    first, repeated = (run_cli(bench.home, "train", bench.data) for _ in range(2))
    print_result("train, and again", first, repeated, f"{repeated.seconds / first.seconds:.1%}")
    for category_result in first.result["categories"]:
        metrics = (
            f"{name} {value:.3f}"
            for name, value in category_result["metrics"].items()
            if value is not None
        )
        print_result(category_result["category"], *metrics)


def measure_scoring(bench):
    """An archive in S3, at two sizes. Both go through Ray Data."""
    inspect = faultline.load(bench.work / "champion").inspect
    shutil.rmtree(bench.work / "s3", ignore_errors=True)
    home = bench.make_separate_home(bench.work / "s3")
    with S3(bench.work / "s3") as s3:
        os.environ.update(s3.environment)
        for count in (200, 2000):
            root = f"s3://plant/{count}"
            uris = [f"{root}/archive/{bench.category}/{index}.jpg" for index in range(count)]
            for uri, source in zip(uris, bench.make_archive(count), strict=True):
                filesystem.write_bytes(uri, source.read_bytes())
            loop_seconds = count * time_interleaved({"loop": inspect}, uris[:61])["loop"]
            arguments = f"{root}/archive", f"--out={root}/out", "--set=archive.local_up_to=0"
            job = run_cli(home, "score", *arguments)
            assert job.result["scored"] == count
            print_result(
                f"score {count} from S3, loop",
                job,
                f"{loop_seconds:.0f} s",
                f"{loop_seconds / job.seconds:.2f}×",
            )


def measure_http(bench):
    inspect = faultline.load(bench.work / "champion").inspect
    images = [path.read_bytes() for path in bench.make_archive(160)]
    with (
        Faultline(bench.work / "serve.log", {"FAULTLINE_HOME": str(bench.home)}) as server,
        httpx.Client(base_url=server.url, timeout=120) as client,
        ThreadPoolExecutor(16) as clients,
    ):

        def post_image(image):
            url = f"/v1/categories/{bench.category}/inspect"
            client.post(url, content=image).raise_for_status()

        loop_seconds, http_seconds = time_interleaved(
            {"inspect": inspect, "http": post_image}, images[:41]
        ).values()
        times = (f"{1000 * seconds:.0f} ms" for seconds in (http_seconds, loop_seconds))
        print_result("HTTP, inspect", *times, f"{http_seconds / loop_seconds - 1:+.0%}")
        concurrent_seconds = measure_seconds(list, clients.map(post_image, images)) / len(images)
        rates = (f"{1 / seconds:.2f} a second" for seconds in (concurrent_seconds, loop_seconds))
        print_result(
            "HTTP with 16 clients, loop", *rates, f"{loop_seconds / concurrent_seconds:.2f}×"
        )


def measure_category_scaling(bench):
    """Small categories of 16 images, at two counts. The loop is timed on four of them."""
    good_paths, root = bench.list_images("train/good/*"), bench.work / "many"
    shutil.rmtree(root, ignore_errors=True)
    for count in (4, 40):
        for index in range(count * 16):  # trailing bytes give each image a distinct content hash
            data = good_paths[index % len(good_paths)].read_bytes() + str(index).encode()
            filesystem.write_bytes(
                f"{root}/{count}/part{index // 16}/train/good/{index}.jpg", data, durable=False
            )
    directories = sorted((root / "40").iterdir())[:5]
    fit_seconds = time_interleaved({"fit": faultline.fit}, directories)["fit"]
    for count in (4, 40):
        job, loop_seconds = (
            run_cli(root / f"home{count}", "train", root / str(count)),
            count * fit_seconds,
        )
        print_result(
            f"train {count} categories, loop",
            job,
            f"{loop_seconds:.0f} s",
            f"{loop_seconds / job.seconds:.2f}×",
        )


def measure_startup(bench):
    def run_command(*arguments):
        command = [sys.executable, "-m", "faultline", *map(str, arguments)]
        environment = os.environ | {"FAULTLINE_HOME": str(bench.home)}
        subprocess.run(command, env=environment, check=True, capture_output=True)

    def score_one(path):
        run_command("score", path, "--category", bench.category, "--out", bench.work / "one")

    shutil.rmtree(bench.work / "one", ignore_errors=True)
    candidates = {"--help": lambda _: run_command("--help"), "score of one file": score_one}
    for name, seconds in time_interleaved(candidates, bench.list_images("test/good/*")[:6]).items():
        print_result(name, f"{seconds:.2f} s")
