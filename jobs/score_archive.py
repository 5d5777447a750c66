#!/usr/bin/env python3
"""Scores and reports what is new in an archive. Takes the arguments of `faultline score`."""

import sys

from faultline.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["score", *sys.argv[1:]]))
