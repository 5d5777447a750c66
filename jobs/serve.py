#!/usr/bin/env python3
"""Serves the champions until the job is stopped. Takes the arguments of `faultline serve`."""

import sys

from faultline.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
