"""Makes file permissions apply to a test's subprocess, even when the tests run as root."""

import os
import shutil

import pytest


def get_unprivileged_prefix():
    if os.geteuid():
        return []
    if not shutil.which("setpriv"):
        pytest.skip("root ignores file permissions, and setpriv is not installed")
    return ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
