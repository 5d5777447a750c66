#!/usr/bin/env python3
"""Promotes a challenger if the gate accepts it. Takes the arguments of `faultline promote`."""

import sys

from faultline.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["promote", *sys.argv[1:]]))
