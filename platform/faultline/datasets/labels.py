"""Interprets the names of directories, manifest labels and annotation classes."""

import difflib
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from faultline.datasets.samples import Split
from faultline.errors import UsageError

Role = Literal[
    "good",
    "defective",
    "mask",
    "ignored",
    "category",
    "neutral",  # a split, or a container such as images/
    "unknown",  # a defect type, if the layout confirms it
    "ambiguous",  # resembles a label, so only data.labels can resolve it
]


class Meaning(NamedTuple):
    role: Role
    split: Split | None = None
    defect_type: str | None = None
    suggests_defect: bool = False  # an unknown name with a word such as "crack"
    is_configured: bool = False  # by data.labels


def _parse_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_GOOD_WORDS = _parse_words(
    """good ok okay normal nominal pass passed accept accepted acceptable conform conforming healthy
    intact flawless undamaged gut gutteil gutteile io inordnung fehlerfrei bon bonne conforme bueno
    buena buenos buenas buono buoni goed 良品 合格 合格品 正常 양품 정상"""
)
_DEFECTIVE_WORDS = _parse_words(
    """bad ng nok ko def defective defect defects anomaly anomalies anomalous abnormal fail failed
    fault faults faulty reject rejected rejects scrap nogood schlecht schlechtteile nio ausschuss
    defekt fehler fehlerhaft mauvais défaut défectueux malo defectuoso difettoso scarto 不良 不良品
    不合格 異常 异常 缺陷 불량"""
)
_DEFECT_TYPE_WORDS = _parse_words(
    """bend bent blister blowhole break broken bubble burn burnt burr chipped color colour
    combined contaminated contamination corrosion crack cracked cracks cut damage damaged deformed
    dent dented dents dirt dirty discoloration dust flip fold foreign fray hole holes inclusion leak
    manipulated misaligned misplaced missing pinhole pit poke pore porosity rough rust scratch
    scratched scratches scuff smudge squeeze stain stains swap tear torn uneven void wrinkle
    wrong kratzer riss delle"""
)
_NEGATIONS = _parse_words("no non not without free kein keine ohne nicht sans sin senza")
_MASK_WORDS = _parse_words(
    """groundtruth gt mask masks label labels annotations segmentation segmentations
    segmentationclass segmentationobject"""
)
_CONTAINER_WORDS = _parse_words(
    "image images img imgs jpegimages rgb data dir folder set split public"
)
_QUALIFIERS = _CONTAINER_WORDS | _parse_words(
    "part parts sample samples piece pieces item items teile bilder front back top bottom side"
)
_UNDECIDED_WORDS = _parse_words(
    """true false yes no y n positive negative pos neg none na nan null unknown unlabelled unlabeled
    unsorted unsure uncertain maybe borderline review todo tbd clean"""
)
_IGNORED_NAMES = _parse_words("testprivate testprivatemixed")  # MVTec AD 2 publishes no labels
_CONFIGURED_ROLES: dict[str, Role] = {"ignore": "ignored", "category": "category"}
_MAX_LISTED_NAMES = 20


class Vocabulary:
    """The built-in names, overridden by `labels` (the setting data.labels)."""

    def __init__(self, labels: Mapping[str, str]) -> None:
        self._meanings = {
            tuple(map(normalize_name, re.split(r"[/\\]", key.strip("/\\ ")))): (
                _parse_configured_value(key, value)
            )
            for key, value in labels.items()
        }

    def get_meaning(self, path: Sequence[str]) -> Meaning:
        """Interprets the last name of `path`. The longest matching key of `labels` applies."""
        names = tuple(map(normalize_name, path))
        for start in range(len(names)):
            if meaning := self._meanings.get(names[start:]):
                return meaning
        return _parse_name(path[-1])


def normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def format_label_help(names: Iterable[str]) -> str:
    """Returns the data.labels mapping that the user must complete for `names`."""
    names = sorted(set(names))
    lines = [f"    {json.dumps(name, ensure_ascii=False)}: LABEL" for name in names]
    if len(lines) > _MAX_LISTED_NAMES:
        lines[_MAX_LISTED_NAMES:] = [f"    # and {len(lines) - _MAX_LISTED_NAMES} more"]
    return "\n".join(
        [
            "Add this to the file that you pass as --config, and replace each LABEL with good, "
            "defective, a defect type, mask, category or ignore:",
            "data:",
            "  labels:",
            *lines,
        ]
    )


def _parse_configured_value(key: str, value: str) -> Meaning:
    """`value` is a label, a split, or both as in "test/good"."""
    prefix, _, label = value.strip().partition("/")
    split = SPLITS.get(normalize_name(prefix)) if label else None
    label = (label if split else value).strip()
    meaning = _parse_name(label)
    if role := _CONFIGURED_ROLES.get(normalize_name(label)):
        meaning = Meaning(role)
    elif meaning.role == "ambiguous" or label == "LABEL" or not any(map(str.isalpha, label)):
        raise UsageError(
            f"data.labels.{key} must be good, defective, a defect type, mask, category, ignore or "
            f"a split, got {value!r}."
        )
    elif meaning.role == "unknown":
        meaning = Meaning("defective", defect_type=label)
    return meaning._replace(split=split or meaning.split, is_configured=True)


@lru_cache(maxsize=4096)
def _parse_name(name: str) -> Meaning:
    name = unicodedata.normalize("NFKC", name)  # full-width letters
    separated = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name)  # camelCase
    words = re.findall(r"[^\W\d_]+|\d+", normalize_name(separated))
    if "".join(words) in _IGNORED_NAMES:
        return Meaning("ignored")
    split = next((SPLITS[word] for word in words if word in SPLITS), None)
    words = [word for word in words if word not in SPLITS]
    if (split or words) and _CONTAINER_WORDS.issuperset(words):
        return Meaning("neutral", split)

    core = [word for word in words if word not in _QUALIFIERS and not word.isdigit()]
    if "".join(word for word in words if word not in _CONTAINER_WORDS) in _MASK_WORDS:
        return Meaning("mask", split)
    if (is_good := _parse_polarity("".join(core))) is not None:
        return Meaning("good" if is_good else "defective", split)

    suggests_defect = not (_DEFECTIVE_WORDS | _DEFECT_TYPE_WORDS).isdisjoint(words)
    if (
        any(_parse_polarity(word) for word in words)
        or (suggests_defect and not _NEGATIONS.isdisjoint(words))
        or not name.isprintable()
        or "".join(core) in _UNDECIDED_WORDS
        or difflib.get_close_matches("".join(core), _GOOD_WORDS, 1, 0.85)
    ):
        return Meaning("ambiguous", suggests_defect=suggests_defect)
    return Meaning("unknown", suggests_defect=suggests_defect)


def _parse_polarity(text: str) -> bool | None:
    """True for a word that means good, False for defective, and None for neither."""
    if text in _GOOD_WORDS or text in _DEFECTIVE_WORDS:
        return text in _GOOD_WORDS
    for negation in _NEGATIONS:
        stem = text.removesuffix(negation) if negation == "free" else text.removeprefix(negation)
        if stem in _GOOD_WORDS or stem in _DEFECTIVE_WORDS:
            return stem in _DEFECTIVE_WORDS
    return None
