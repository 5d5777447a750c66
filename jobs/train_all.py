#!/usr/bin/env python3
"""Trains and registers every category. Takes the arguments of `faultline train`."""

import sys

from faultline.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
