"""The edge install, the hot folder and the ONNX file.

    python -m benchmarks.edge GOOD TEST --work DIR [--config PRESET] [--only PART]…

GOOD is a directory of good images, and TEST a directory tree of other images of that product. DIR
keeps the model and the edge install between runs. `latency` needs mosquitto on the PATH, and `peer`
needs anomalib. Run nothing else on the machine meanwhile.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import psutil

import faultline
from benchmarks.measure import print_result, time_interleaved
from faultline.config import load_config
from faultline.datasets.samples import is_image
from faultline.images.decode import decode_image
from faultline.models.onnx_graph import create_session
from faultline.storage.exported_model import write_exported_model
from tests.edge.receivers import Mosquitto, subscribe_to_all
from tests.helpers import ROOT
from tests.services import Server, wait_until

_PEER_SIDE = 256
# Prints the seconds that `inspect` takes for each path on its standard input.
_TIME_INSPECT_SCRIPT = """
import sys, time, faultline
inspector = faultline.load(sys.argv[1])
for line in sys.stdin:
    started_at = time.perf_counter()
    inspector.inspect(line.rstrip("\\n"))
    print(time.perf_counter() - started_at, flush=True)
"""


def list_images(directory):
    return sorted(path for path in directory.rglob("*") if is_image(str(path)))


def prepare_model(arguments):
    if not (directory := arguments.work / f"model-{arguments.config or 'default'}").exists():
        recipe = load_config(arguments.config, arguments.set).get_recipe("")
        inspector = faultline.fit(list_images(arguments.good), recipe)
        write_exported_model(str(directory), inspector, "benchmark", 1)
    return directory


def prepare_install(arguments):
    """Installs the present source. Returns the environment's `bin` directory."""
    if not (environment := arguments.work / "venv").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run([environment / "bin/pip", "install", "-q", ROOT / "infra/edge"], check=True)
    return environment / "bin"


def prepare_onnx_session(arguments):
    faultline.load(prepare_model(arguments)).export_onnx(path := arguments.work / "model.onnx")
    return create_session(str(path))


@contextmanager
def run_watcher(arguments, first_image):
    """Yields the process, its directory, the messages, and the seconds to the first message."""
    model, programs = prepare_model(arguments), prepare_install(arguments)
    with tempfile.TemporaryDirectory(dir=arguments.work) as name:
        root = Path(name)
        (camera := root / "camera").mkdir()
        shutil.copy(first_image, camera)
        variables = ("HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME", "HF_HOME", "FAULTLINE_HOME")
        environment = dict.fromkeys(variables, str(root / "empty")) | {"PYTHONPATH": ""}
        with Mosquitto(root / "broker") as broker, subscribe_to_all(broker) as received:
            options = "--model", model, "--out", root / "out", "--mqtt", broker.url
            command = [programs / "faultline", "watch", camera, *options]
            started_at = time.perf_counter()
            with Server(command, root / "log", lambda: received.verdicts, environment) as watcher:
                start_seconds = received.verdicts[0]["at"] - started_at
                yield watcher.process, camera, received.verdicts, start_seconds


def measure_install(arguments):
    files = prepare_install(arguments).parent.rglob("*")
    size = sum(file.stat().st_size for file in files if file.is_file() and not file.is_symlink())
    print_result("the edge install", f"{size / 1e6:.0f} MB")


def measure_latency(arguments):
    """`watch` and `inspect` both run in the edge install, and take each image in turn."""
    images, rounds = list_images(arguments.test)[:40], []
    python = [arguments.work / "venv/bin/python", "-I", "-c", _TIME_INSPECT_SCRIPT]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with (
        run_watcher(arguments, images[0]) as (_, camera, messages, start_seconds),
        subprocess.Popen([*python, prepare_model(arguments)], **pipes) as baseline,
    ):
        for index, image in enumerate(images):
            print(image, file=baseline.stdin)
            inspect_seconds = float(baseline.stdout.readline())
            messages.clear()
            with open(camera / f"new{index}{image.suffix}", "wb", buffering=0) as file:
                file.write(image.read_bytes())
                closed_at = time.perf_counter()
            wait_until(lambda: messages)
            rounds.append((inspect_seconds, messages[0]["at"] - closed_at))
            time.sleep(0.1)  # the overlay is rendered after the message
    inspect_ms, watch_ms = (1000 * statistics.median(t) for t in zip(*rounds[1:], strict=True))
    print_result("from the start to the first MQTT message", f"{start_seconds:.1f} s")
    print_result("`inspect`; close to MQTT", f"{inspect_ms:.0f} ms", f"{watch_ms:.0f} ms")


def measure_memory(arguments):
    images, sizes = list_images(arguments.test), []
    step = arguments.files // 10
    with run_watcher(arguments, images[0]) as (process, camera, messages, _):
        for start in range(0, 10 * step, step):
            messages.clear()
            for index in range(start, start + step):
                image = images[index % len(images)]
                os.symlink(image.absolute(), camera / f"new{index}{image.suffix}")
            wait_until(lambda: len(messages) >= step, 3600)
            sizes.append(f"{psutil.Process(process.pid).memory_info().rss / 1e6:.0f}")
    print_result(f"resident MB after each {step:,} files", ", ".join(sizes))


def measure_agreement(arguments):
    inspector, session = faultline.load(prepare_model(arguments)), prepare_onnx_session(arguments)
    differences = []
    for path in list_images(arguments.test)[:: arguments.stride]:
        pixels = decode_image(path).pixels
        (score,) = session.run(["score"], {"image": pixels})
        differences.append([abs(score / inspector.inspect(x).score - 1) for x in (pixels, path)])
    maxima = (f"{max(column):.2%}" for column in zip(*differences, strict=True))
    print_result("largest score difference from Python: given pixels; given the file", *maxima)


def measure_peer(arguments):
    """From pixels to score. PatchCore has its default memory bank's size, with random values."""
    import cv2
    import numpy as np

    from benchmarks.peers import _build_untrained

    good_count = len(list_images(arguments.good))
    if not any((root := arguments.work / f"patchcore-{good_count}").rglob("*.onnx")):
        with redirect_stdout(sys.stderr):
            _build_untrained("Patchcore", good_count).to_onnx(root, input_size=(_PEER_SIDE,) * 2)
    ours, peer = prepare_onnx_session(arguments), create_session(str(next(root.rglob("*.onnx"))))

    def run_peer(pixels):
        planes = cv2.resize(pixels, (_PEER_SIDE, _PEER_SIDE)).transpose(2, 0, 1)
        return peer.run(None, {peer.get_inputs()[0].name: planes[None] / np.float32(255)})

    frames = [decode_image(path).pixels for path in list_images(arguments.test)[:12]]
    candidates = {"ours": lambda pixels: ours.run(None, {"image": pixels}), "peer": run_peer}
    seconds = time_interleaved(candidates, frames)
    times = (f"{1000 * value:.0f} ms" for value in seconds.values())
    print_result("model.onnx; PatchCore", *times, f"{seconds['peer'] / seconds['ours']:.2f}×")


PARTS = {
    "install": measure_install,
    "latency": measure_latency,
    "memory": measure_memory,
    "agreement": measure_agreement,
    "peer": measure_peer,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("good", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--work", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--config", metavar="PRESET")
    parser.add_argument("--set", action="append", default=[], help="applies when DIR has no model")
    parser.add_argument("--files", type=int, default=10_000, help="for `memory`")
    parser.add_argument("--stride", type=int, default=4, help="`agreement` takes every nth image")
    parser.add_argument("--only", action="append", choices=PARTS)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.only or PARTS:
        PARTS[name](arguments)


if __name__ == "__main__":
    main()
