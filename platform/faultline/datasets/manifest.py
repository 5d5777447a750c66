"""Reads a data set that is listed in a CSV file."""

import csv
import io
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath

from faultline import filesystem
from faultline.datasets.labels import SPLITS, Meaning, Vocabulary, format_label_help, normalize_name
from faultline.datasets.samples import (
    CategoryDataset,
    DirectoryReading,
    Sample,
    Split,
    get_default_split,
    merge_readings,
)
from faultline.errors import FaultlineError, UsageError
from faultline.filesystem import FileInfo

_COLUMNS = {
    **dict.fromkeys(("image", "imagepath", "path", "file", "filename", "filepath", "uri"), "image"),
    **dict.fromkeys(("category", "object", "product"), "category"),
    **dict.fromkeys(("mask", "maskpath"), "mask"),
    "label": "label",
    "split": "split",
    "defecttype": "defect type",
}

_Row = dict[str, str]  # by column


def is_manifest(uri: str) -> bool:
    return uri.lower().endswith((".csv", ".tsv"))


def read_manifest(uri: str, root: str, vocabulary: Vocabulary) -> list[CategoryDataset]:
    """Relative paths start at `root`, whose name is the category if no column gives one."""
    rows = list(_read_rows(uri))
    meanings = _parse_labels(rows, vocabulary)
    categories: dict[str, CategoryDataset] = {}
    readings: dict[str, list[DirectoryReading]] = defaultdict(list)
    listings: dict[str, dict[str, FileInfo]] = {}
    for location, row in rows:
        name = row.get("category") or PurePosixPath(root).name
        category = categories.setdefault(name, CategoryDataset(name))
        meaning, source = meanings[row["label"]], f"label {row['label']}"
        if meaning.role == "ignored":
            readings[name].append(DirectoryReading(source, "ignored"))
            continue
        defective = meaning.role == "defective"
        split = _parse_split(row.get("split", ""), location) or meaning.split
        sample = Sample(
            _resolve_file(row["image"], root, listings),
            split or get_default_split(defective),
            defective,
            _resolve_file(row["mask"], root, listings).uri if row.get("mask") else None,
            defect_type=(row.get("defect type") or meaning.defect_type) if defective else None,
        )
        category.samples.append(sample)
        readings[name].append(DirectoryReading.from_sample(source, sample))
    for name, category in categories.items():
        category.samples.sort(key=lambda sample: sample.file)
        category.directories = merge_readings(readings[name])
    return list(categories.values())


def _read_rows(uri: str) -> Iterator[tuple[str, _Row]]:
    """Yields each row with its location. A title may precede the header."""
    shown_uri = filesystem.redact_credentials(uri)
    try:
        text = filesystem.read_bytes(uri).decode("utf-8-sig")
    except FileNotFoundError:
        raise FaultlineError(f"{shown_uri} does not exist.") from None
    except UnicodeDecodeError:
        raise FaultlineError(f"{shown_uri} is not UTF-8 text: save it as 'CSV UTF-8'.") from None
    for separator in ",;\t|":
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True
        )
        header: list[str | None] = []
        for cells in reader:
            names = [_COLUMNS.get("".join(filter(str.isalpha, cell.lower()))) for cell in cells]
            if "image" in names and "label" in names:
                if duplicate := next((n for n in names if n and names.count(n) > 1), None):
                    raise FaultlineError(
                        f"{shown_uri} has two columns for the {duplicate}: keep one."
                    )
                header = names
            elif header and any(cell.strip() for cell in cells) and not cells[0].startswith("# "):
                location = f"{shown_uri}, line {reader.line_num}"
                padded = zip(header, cells + [""] * len(header), strict=False)
                row = {name: cell.strip() for name, cell in padded if name}
                if empty := [n for n in ("image", "category", "label") if row.get(n) == ""]:
                    raise FaultlineError(f"{location}: the {empty[0]} is missing.")
                yield location, row
        if header:
            return
    raise FaultlineError(
        f"{shown_uri} has no header with the columns 'image' and 'label' "
        "(optional: category, split, mask, defect_type). Save it as 'CSV UTF-8'."
    )


def _parse_labels(rows: list[tuple[str, _Row]], vocabulary: Vocabulary) -> dict[str, Meaning]:
    """An unknown label is a defect type if another label identifies the good images."""
    meanings = {row["label"]: vocabulary.get_meaning([row["label"]]) for _, row in rows}
    spellings: dict[str, str] = {}  # "Crack" and "crack" are one type
    has_good_label = any(meaning.role == "good" for meaning in meanings.values())
    for label, meaning in meanings.items():
        is_word = any(map(str.isalpha, label))  # plants use 0 and 1 both ways
        if meaning.role == "unknown" and is_word and (has_good_label or meaning.suggests_defect):
            defect_type = spellings.setdefault(normalize_name(label), label)
            meanings[label] = Meaning("defective", defect_type=defect_type)
    unclear = [n for n, m in meanings.items() if m.role not in ("good", "defective", "ignored")]
    if unclear:
        location = next(location for location, row in rows if row["label"] == unclear[0])
        raise UsageError(
            f"{location}: the label {unclear[0]!r} is unclear. Write 'good' or 'bad', or map it.\n"
            + format_label_help(unclear)
        )
    return meanings


def _parse_split(text: str, location: str) -> Split | None:
    if text and text.lower() not in SPLITS:
        raise FaultlineError(f"{location}: the split {text!r} is not train, validation or test.")
    return SPLITS.get(text.lower())


def _resolve_file(cell: str, root: str, listings: dict[str, dict[str, FileInfo]]) -> FileInfo:
    """Returns the file that `cell` names. A missing file is reported later, as unreadable."""
    path = cell.replace("\\", "/").removeprefix("./")
    uri = filesystem.normalize_uri(
        path if path.startswith("/") or "://" in path else f"{root}/{path}"
    )
    directory = uri.rpartition("/")[0]
    if directory not in listings:  # macOS and Windows use different Unicode normal forms
        files = (c for c in filesystem.list_directory(directory) if isinstance(c, FileInfo))
        listings[directory] = {unicodedata.normalize("NFC", file.uri): file for file in files}
    return listings[directory].get(unicodedata.normalize("NFC", uri), FileInfo(uri, 0, 0.0, ""))
