"""The most files a second that one scoring run can handle: the real pipeline, a trivial model.

    python -m benchmarks.scoring_ceiling [--files 100000] [--s3] [--cache DIR]

Workers read and hash every file and build its row, but run no network. More workers speed that
up, so the ceiling is set by the driver: one second over its CPU time for each file. That time is
the whole process's, in all threads, and leaves out imports and the start of Ray.
"""

import argparse
import os
import resource
import tempfile
import time
import zlib
from contextlib import ExitStack
from datetime import date, timedelta
from itertools import batched
from pathlib import Path
from types import SimpleNamespace

import faultline
from benchmarks.measure import print_result
from faultline import filesystem
from faultline.images.exposure import Exposure
from faultline.inspection.result import Inspection
from faultline.workflows.scoring.pipeline import score_archive
from faultline.workflows.scoring.worker import Scorer
from tests.helpers import ROOT, make_context, register_inspector
from tests.services import S3

_FILES_PER_DIRECTORY = 2000


class TrivialInspector:
    """Passes every file, with values that vary as real ones do, so that rows compress no better."""

    card = SimpleNamespace(
        encoding=SimpleNamespace(iterate_batches=lambda load, items, _: [list(map(load, items))])
    )

    def decode_image(self, data):
        return zlib.crc32(data) / 2**33

    def inspect_decoded(self, values):
        return [Inspection("pass", x, exposure=Exposure(x, x, x), novelty=x) for x in values]


class TrivialScorer(Scorer):
    def _open_inspector(self, category):
        return TrivialInspector()


def generate_archive(source, file_count):
    for index, numbers in enumerate(batched(range(file_count), _FILES_PER_DIRECTORY)):
        directory = (
            f"{source}/washer/camera{index % 10}/{date(2027, 1, 1) + timedelta(index // 50)}"
        )
        contents = {f"{directory}/{n:08}.jpg": b"%d" % n for n in numbers}
        if filesystem.is_local(source):
            os.makedirs(directory, exist_ok=True)
            for path, data in contents.items():
                Path(path).write_bytes(data)
        else:
            filesystem.get_filesystem(source)[0].pipe(contents, batch_size=16)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--s3", action="store_true", help="keep the archive in a local SeaweedFS")
    parser.add_argument("--cache", metavar="DIR", help="keeps local archives between runs")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        work = stack.enter_context(tempfile.TemporaryDirectory(prefix="faultline-"))
        source = os.path.abspath(f"{arguments.cache or work}/{arguments.files}")
        if arguments.s3:
            os.environ.update(stack.enter_context(S3(Path(work, "s3"))).environment)
            source = "s3://plant/archive"
        if not filesystem.path_exists(source):
            generate_archive(source, arguments.files)
        context = make_context(f"{work}/home", "archive.pattern={category}/{camera}/{date}")
        inspector = faultline.load(ROOT / "tests/storage/format_1/mrft")
        context.registry.set_champion(register_inspector(context.home.uri, "washer", inspector))
        stack.enter_context(context).ensure_cluster()
        import faultline.cluster.ray_data as _  # noqa: F401

        print_result("run", "driver CPU a file", "ceiling", "elapsed", "driver's peak memory")
        for name, counter in (("new", "scored"), ("already done", "already_done")):
            cpu_start, wall_start = time.process_time(), time.perf_counter()
            summary = score_archive(context, source, f"{work}/out", scorer=TrivialScorer)
            cpu_seconds = time.process_time() - cpu_start
            assert getattr(summary, counter) == arguments.files, summary
            print_result(
                f"{arguments.files:,} files, {name}",
                f"{1e6 * cpu_seconds / arguments.files:.1f} µs",
                f"{arguments.files / cpu_seconds:,.0f} a second",
                f"{time.perf_counter() - wall_start:.0f} s",
                f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB",
            )


if __name__ == "__main__":
    main()
