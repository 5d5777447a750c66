import pytest

from faultline.datasets.layouts import find_categories
from faultline.errors import FaultlineError
from tests.helpers import write_file


def read_samples(root, text, labels=None):
    write_file(root / "manifest.csv", text.encode())
    (category,) = find_categories(str(root), labels=labels)
    assert category.name == root.name
    return {
        s.file.uri.removeprefix(f"{root}/"): (s.split, s.defective, s.defect_type)
        for s in category.samples
    }


@pytest.mark.parametrize(
    "text",
    [
        "image,label\nsub/é 1.png,good\nb.png,bad\n",
        "\ufeffsep=;\r\nFile Name;Label;\r\nsub\\é 1.png;OK;\r\n;;\r\nb.png; NG ;\r\n",
        'Line 3 images\n\nlabel\tpath\ngood\t"sub/é 1.png"\ndefective\t./b.png',
    ],
)
def test_manifest_is_read_as_spreadsheets_save_it(tmp_path, text):
    for name in ("sub/é 1.png", "b.png"):
        write_file(tmp_path / name, b"x")
    assert read_samples(tmp_path, text) == {
        "sub/é 1.png": ("train", False, None),
        "b.png": ("test", True, None),
    }


def test_manifest_gives_defect_types_and_training_defects(tmp_path):
    text = (
        "image,label,split,defect_type\n"
        "a,ＯＫ,,\nb,sink mark,train,\nc,Sink Mark,,\nd,NG,train,\n"
        "e,NG,val,burr\nf,0,,\nh,good,,\ng,?,,\n"
    )
    assert read_samples(tmp_path, text, {"0": "good", "?": "ignore"}) == {
        "a": ("train", False, None),
        "b": ("train", True, "sink mark"),
        "c": ("test", True, "sink mark"),
        "d": ("train", True, None),
        "e": ("validation", True, "burr"),
        "f": ("train", False, None),
        "h": ("train", False, None),
    }


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (b"image,label\na.png,1\n", "line 2: the label '1' is unclear"),
        (b"image,label\na.png,good\nb.png,TRUE\n", "line 3: the label 'TRUE' is unclear"),
        (b"image,label\na.png,good\nb.png,god\n", "line 3: the label 'god' is unclear"),
        (b"image,label\na.png,sano\nb.png,rotto\n", '"rotto": LABEL\n    "sano": LABEL'),
        (b"image,label\na.png,good\nb.png,\x1b[32mgood\n", "line 3: the label .* is unclear"),
        (b"image,label\na.png,\n", "line 2: the label is missing"),
        ("image,label\né.png,ok".encode("cp1252"), "CSV UTF-8"),
        (b"a,b\n", "'image' and 'label'"),
    ],
)
def test_unclear_manifest_is_refused_with_the_cause(tmp_path, data, expected_message):
    with pytest.raises(FaultlineError, match=expected_message):
        find_categories(write_file(tmp_path / "list.csv", data))
