import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import numpy as np

from faultline.storage.home import Home
from tests.helpers import register_inspector


@contextmanager
def generate_load(url, image, client_count=3):
    """Posts `image` in a loop. Yields the `results`, and the `errors` that stopped clients."""
    load, stopped = SimpleNamespace(results=[], errors=[]), threading.Event()

    def send_requests():
        with httpx.Client(timeout=60) as client:
            while not stopped.is_set():
                load.results.append(client.post(url, content=image).raise_for_status().json())

    with ThreadPoolExecutor(client_count) as pool:
        clients = [pool.submit(send_requests) for _ in range(client_count)]
        try:
            yield load
        finally:
            stopped.set()
    load.errors = [error for client in clients if (error := client.exception())]


def register_damaged_version(home, inspector, category="washer"):
    version = register_inspector(home, category, inspector)
    directory = Home(str(home)).get_model_directory(category, version.fingerprint)
    os.truncate(f"{directory}/weights.safetensors", 100)
    return version


def make_raw_frame(pixels, pixel_format):
    """What a camera delivers for the RGB `pixels`. Mono takes the red channel."""
    name = pixel_format.rstrip("816")
    if name.startswith("Bayer"):
        tile = {"RG": "RGGB", "GR": "GRBG", "GB": "GBRG", "BG": "BGGR"}[name[-2:]]
        values = np.empty(pixels.shape[:2], np.uint8)
        for index, colour in enumerate(tile):
            row, column = divmod(index, 2)
            values[row::2, column::2] = pixels[row::2, column::2, "RGB".index(colour)]
    else:
        values = {"Mono": pixels[..., 0], "RGB": pixels, "BGR": pixels[..., ::-1]}[name]
    return (values.astype("<u2") * 257 if pixel_format.endswith("16") else values).tobytes()
