"""Result files with chosen values, as input to queries and reports."""

import csv
import uuid
from datetime import datetime

from faultline.inspection.result import Inspection
from faultline.storage import results

SCORES = {"pass": 0.4, "review": 0.9, "reject": 3.0, "error": None}


def make_result_row(verdict="pass", taken_at="2026-03-01T12:00Z", category="washer", **columns):
    key, time = uuid.uuid4().hex, datetime.fromisoformat(taken_at)
    inspection = Inspection(verdict, SCORES[verdict])
    row = results.make_row(f"/archive/{key}.jpg", category, 1, key, inspection)
    return row | {"taken_at": time, "day": time.date()} | columns


def write_results(directory, rows):
    results.append_rows(str(directory), rows)
    return str(directory)


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
