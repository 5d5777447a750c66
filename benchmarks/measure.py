"""Time and memory measurement for the speed benchmarks."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Bench:
    data: Path  # a directory of categories, in the MVTec AD layout
    category: str  # the one whose images and champion are used
    work: Path

    @property
    def home(self):
        return self.work / "home"

    def make_separate_home(self, directory):
        """A copy to score from, since a home remembers where its results went."""
        return shutil.copytree(self.home, directory / "home", ignore=lambda *_: ["features"])

    def list_images(self, pattern):
        return sorted((self.data / self.category).glob(pattern))

    def make_archive(self, count):
        """Returns test images, of which one in twenty is defective."""
        good = self.list_images("test/good/*")
        defective = sorted(set(self.list_images("test/*/*")) - set(good))
        pools = [defective if n % 20 == 19 else good for n in range(count)]
        return [pool[n * 7 % len(pool)] for n, pool in enumerate(pools)]


@dataclass(frozen=True)
class Cost:
    seconds: float
    gigabytes: float
    printed: str

    @property
    def result(self):
        return json.loads(self.printed)

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.gigabytes:.2f} GB"


def measure_command(command, environment=None, timeout=None):
    """Wall time, and the peak of all its processes' proportional set sizes.

    Reading those takes CPU from the job, so it gets a fiftieth of the time at most.
    """
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as printed:
        process = subprocess.Popen(
            [str(word) for word in command], env=os.environ | (environment or {}), stdout=printed
        )
        while process.poll() is None:
            if timeout and time.perf_counter() - started > timeout:
                process.kill()
                process.wait()
                return None
            before = time.process_time()
            with suppress(psutil.Error):
                root = psutil.Process(process.pid)
                processes = [root, *root.children(recursive=True)]
                peak = max(peak, sum(member.memory_full_info().pss for member in processes))
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(2, 50 * (time.process_time() - before)))
        seconds = time.perf_counter() - started
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        printed.seek(0)
        return Cost(seconds, peak / 1e9, printed.read())


def run_cli(home, *arguments):
    command = [sys.executable, "-m", "faultline", *arguments, "--json"]
    return measure_command(command, {"FAULTLINE_HOME": str(home)})


def measure_seconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def time_interleaved(candidates, inputs):
    """Returns each candidate's median seconds. The first input is a warm-up."""
    rounds = [
        [measure_seconds(candidate, item) for candidate in candidates.values()] for item in inputs
    ][1:]
    return dict(zip(candidates, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def print_result(what, *figures):
    print(f"| {what} | {' | '.join(map(str, figures))} |", flush=True)
