import numpy as np
import pytest
import yaml

from faultline.datasets.layouts import find_categories
from faultline.datasets.masks import read_mask
from faultline.errors import FaultlineError, UsageError
from faultline.images.decode import to_png
from tests.helpers import write_file

PHOTO = to_png(np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8))
DEFECT_MASK = np.zeros((40, 60), bool)
DEFECT_MASK[10:20, 10:30] = True
MASK, BLANK_MASK = to_png(DEFECT_MASK), to_png(np.zeros((40, 60), np.uint8))
GOOD, GOOD_TEST = ("train", False, None), ("test", False, None)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "line"


@pytest.fixture
def find_samples(root):
    """Writes `names` and `files`. Returns each category's (split, defective, mask) by image."""

    def get_relative_path(uri):
        return uri and uri.removeprefix(f"{root}/")

    def write_and_find(*names, files=(), start="", labels=None):
        for name, data in (dict.fromkeys(names, PHOTO) | dict(files)).items():
            write_file(root / name, data)
        return {
            category.name: {
                get_relative_path(s.file.uri): (s.split, s.defective, get_relative_path(s.mask))
                for s in category.samples
            }
            for category in find_categories(str(root / start), labels=labels)
        }

    return write_and_find


def get_readings(root, labels=None):
    (category,) = find_categories(str(root), labels=labels)
    return [str(reading) for reading in category.directories]


def test_bare_directory_is_one_category_and_other_files_are_skipped(find_samples):
    others = ["._a.JPG", ".DS_Store", "Thumbs.db", "log.csv", "__MACOSX/a.jpg", "a.json", "a.txt"]
    assert find_samples("a.JPG", "b.Tiff", *others) == {"line": {"a.JPG": GOOD, "b.Tiff": GOOD}}


def test_each_bare_subdirectory_is_a_category(find_samples):
    assert find_samples("nut/a.png", "bolt/a.png") == {
        "nut": {"nut/a.png": GOOD},
        "bolt": {"bolt/a.png": GOOD},
    }


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ("good", "bad"),
        ("OK", "NG"),
        ("Normal", "Defective"),
        ("ok", "ko"),
        ("normal_dir", "abnormal_dir"),
        ("gut", "schlecht"),
        ("i.O.", "n.i.O."),
        ("ok_front", "def_front"),
        ("NoDefect", "not OK"),
        ("良品", "不良品"),
    ],
)
def test_good_and_defective_directories_are_one_category(find_samples, good, bad):
    assert find_samples(f"{good}/a.png", f"{bad}/a.png", "masks/a.png") == {
        "line": {f"{good}/a.png": GOOD, f"{bad}/a.png": ("test", True, "masks/a.png")}
    }


def test_mvtec_masks_pair_by_type_and_name(find_samples):
    names = [
        "train/good/0.png",
        "test/good/0.png",
        "test/cut/0.png",
        "test/cut/1.png",
        "test/dent/0.png",
    ]
    masks = ["ground_truth/cut/1_mask.png", "ground_truth/dent/0_mask.png"]
    assert find_samples(*names, *masks, "validation/cut/0.png")["line"] == {
        "train/good/0.png": GOOD,
        "test/good/0.png": ("test", False, None),
        "test/cut/0.png": ("test", True, None),
        "test/cut/1.png": ("test", True, masks[0]),
        "test/dent/0.png": ("test", True, masks[1]),
        "validation/cut/0.png": ("validation", True, None),
    }


def test_btad_as_published(find_samples):
    prefix = "BTech_Dataset_transformed/01"
    categories = find_samples(
        f"{prefix}/train/ok/0.bmp", f"{prefix}/test/ko/0.bmp", f"{prefix}/ground_truth/ko/0.png"
    )
    assert categories["01"][f"{prefix}/test/ko/0.bmp"] == (
        "test",
        True,
        f"{prefix}/ground_truth/ko/0.png",
    )


def test_visa_as_published_with_and_without_its_split(find_samples, tmp_path):
    good, bad, mask = (
        "candle/Data/Images/Normal/0.JPG",
        "candle/Data/Images/Anomaly/0.JPG",
        "candle/Data/Masks/Anomaly/0.png",
    )
    expected = {"candle": {good: GOOD, bad: ("test", True, mask)}}
    assert find_samples(good, bad, mask, start="candle") == expected
    text = (
        "object,split,label,image,mask\n"
        f"candle,train,normal,{good},\n"
        f"candle,test,anomaly,{bad},{mask}\n"
    )
    write_file(tmp_path / "line/split_csv/1cls.csv", text.encode())
    assert find_samples("candle/Data/Images/Normal/unlisted.JPG") == expected


def test_mvtec_ad_2_as_published(find_samples, root):
    mask = "can/test_public/ground_truth/bad/000_regular_mask.png"
    directories = ["train/good", "validation/good", "test_public/good", "test_public/bad"]
    directories += ["test_private", "test_private_mixed"]
    categories = find_samples(*(f"can/{name}/000_regular.png" for name in directories), mask)
    assert list(categories) == ["can"]
    assert categories["can"]["can/test_public/bad/000_regular.png"] == ("test", True, mask)
    assert get_readings(root) == [
        "test_private: 1 ignored",
        "test_private_mixed: 1 ignored",
        "test_public/bad: 1 defective (test)",
        "test_public/good: 1 good (test)",
        "test_public/ground_truth: 1 mask",
        "train/good: 1 good (train)",
        "validation/good: 1 good (validation)",
    ]


def test_mvtec_loco_masks_are_merged_and_paired_by_directory(root):
    for name in (
        "train/good/000",
        "test/good/000",
        *(f"test/logical_anomalies/00{n}" for n in "01"),
    ):
        write_file(root / f"{name}.png", PHOTO)
    masks = {"000/000": DEFECT_MASK, "000/001": DEFECT_MASK[::-1], "001/000": DEFECT_MASK[:, ::-1]}
    for name, mask in masks.items():
        write_file(
            root / f"ground_truth/logical_anomalies/{name}.png", to_png(mask * np.uint8(242))
        )
    (category,) = find_categories(str(root))
    first, second = (sample for sample in category.samples if sample.defective)
    assert first.defect_type == "logical_anomalies" and not category.unmatched_masks
    assert np.array_equal(read_mask(first, (60, 40)), DEFECT_MASK | DEFECT_MASK[::-1])
    assert np.array_equal(read_mask(second, (60, 40)), DEFECT_MASK[:, ::-1])


def test_mvtec_3d_as_published(find_samples):
    names = [
        f"bagel/{directory}/{name}"
        for directory in ("train/good", "test/good", "test/open")
        for name in ("rgb/000.png", "xyz/000.tiff")
    ]
    masks = ["bagel/test/good/gt/000.png", "bagel/test/open/gt/000.png"]
    assert find_samples(*names, *masks, "bagel/calibration/target.tiff") == {
        "bagel": {
            "bagel/train/good/rgb/000.png": GOOD,
            "bagel/test/good/rgb/000.png": GOOD_TEST,
            "bagel/test/open/rgb/000.png": ("test", True, masks[1]),
        }
    }


def test_kolektor_sdd2_is_labelled_by_its_masks(find_samples):
    masks = {
        "train/1_GT.png": BLANK_MASK,
        "train/1_GT (copy).png": BLANK_MASK,
        "train/2_GT.png": MASK,
        "test/3_GT.png": BLANK_MASK,
        "test/4_GT.png": MASK,
    }
    images = [name.replace("_GT", "") for name in masks]
    assert find_samples(*images, "train/without_its_own.png", files=masks) == {
        "line": {
            "train/1.png": GOOD,
            "train/1 (copy).png": GOOD,
            "train/2.png": ("train", True, "train/2_GT.png"),
            "test/3.png": GOOD_TEST,
            "test/4.png": ("test", True, "test/4_GT.png"),
        }
    }


@pytest.mark.parametrize("has_blank_masks", [True, False])
@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}.png", "{}_mask.png"),
        ("{}.jpg", "{}_label.bmp"),
        ("{}.jpg", "{}.png"),
        ("{}.jpg", "{}.jpg.png"),
        ("{}.png", "mask_{}.png"),
        ("{}.png", "{}-GT.PNG"),
        ("{}.png", "masks/{}.png"),
        ("{}.png", "Label/{}_label.png"),
        ("images/{}.jpg", "masks/{}.png"),
        ("img/{}.jpg", "labels/{}.png"),
    ],
)
def test_mask_is_the_label_wherever_it_lies(find_samples, image, mask, has_blank_masks):
    masks = {mask.format("b"): MASK} | ({mask.format("a"): BLANK_MASK} if has_blank_masks else {})
    assert find_samples(image.format("a"), image.format("b"), files=masks) == {
        "line": {image.format("a"): GOOD, image.format("b"): ("test", True, mask.format("b"))}
    }


def test_masks_that_fit_no_image_stop_the_scan(find_samples):
    with pytest.raises(UsageError, match=r"gt1\.png fits no image by name"):
        find_samples("images/img1.png", files={"masks/gt1.png": MASK})


def test_photographs_named_like_masks_are_kept(find_samples):
    names = ["mask/train/good/solder.png", "mask/train/good/solder_mask.png"]
    names += ["mask/train/good/face_mask.png", "mask/train/good/face_mask.jpg"]
    categories = find_samples(*names, "label/a.png", "nut/good/a.png", "io/train/good/a.png")
    assert categories == {
        "mask": dict.fromkeys(names, GOOD),
        "label": {"label/a.png": GOOD},
        "nut": {"nut/good/a.png": GOOD},
        "io": {"io/train/good/a.png": GOOD},
    }


def test_image_named_like_a_mask_pairs_with_its_mask(find_samples):
    images = ["test/good/a.png", "test/label/solder_mask.png"]
    mask = "ground_truth/label/solder_mask_mask.png"
    samples = find_samples(*images, files={mask: MASK})["line"]
    assert samples[images[1]] == ("test", True, mask)


def test_anomalib_folder_layout(find_samples, root):
    images = [f"{name}/00.jpg" for name in ("good", "crack", "colour", "nibbled", "normal_test")]
    samples = find_samples(*images, "mask/colour/00.jpg")["line"]
    assert samples["colour/00.jpg"] == ("test", True, "mask/colour/00.jpg")
    assert get_readings(root) == [
        "colour: 1 defective (test, colour)",
        "crack: 1 defective (test, crack)",
        "good: 1 good (train)",
        "mask: 1 mask",
        "nibbled: 1 defective (test, nibbled)",
        "normal_test: 1 good (test)",
    ]


def test_training_defects_have_types_and_masks(find_samples, root):
    images = ["train/good/0.png", "train/Sink mark/0.png", "train/Sink mark/1.png"]
    images += ["train/bad/0.png", "test/Sink mark/1.png", "NG/burr/2027-01-05/0.png"]
    masks = [f"ground_truth/Sink mark/{number}_mask.png" for number in (0, 1)]
    samples = find_samples(*images, *masks)["line"]
    assert [samples[name][2] for name in images[1:5]] == [masks[0], None, None, masks[1]]
    assert get_readings(root) == [
        "NG/burr: 1 defective (test, burr)",
        "ground_truth: 2 mask",
        "test/Sink mark: 1 defective (test, Sink mark)",
        "train/Sink mark: 2 defective (train, Sink mark)",
        "train/bad: 1 defective (train)",
        "train/good: 1 good (train)",
    ]


@pytest.mark.parametrize("split", ["test", "validation"])
@pytest.mark.parametrize(
    "name", ["gut", "iO", "no_defect", "ok_front", "good_parts", "Defect-Free", "good2", "bueno"]
)
def test_other_names_for_good_are_not_defect_types(find_samples, split, name):
    samples = find_samples("train/good/a.png", f"{split}/{name}/a.png", f"{split}/rotto/a.png")
    assert samples["line"][f"{split}/{name}/a.png"] == (split, False, None)
    assert samples["line"][f"{split}/rotto/a.png"] == (split, True, None)


@pytest.mark.parametrize(
    ("known", "unclear"),
    [
        (["train/good"], ["test/sano", "test/rotto"]),
        (["train/good", "test/good"], ["test/ok_but_dusty"]),
        (["train/good", "test/good"], ["test/no_crack"]),
        (["train/good", "test/good"], ["test/goood"]),
        (["train/good"], ["train/unsorted"]),
        (["good"], ["archive"]),
        ([], ["train/0", "train/1"]),
        ([], ["fine", "scratched"]),
        ([], ["part/fine", "part/scratched"]),
    ],
)
def test_ambiguous_directory_is_refused_with_the_mapping_to_add(find_samples, known, unclear):
    names = [f"{directory}/a.png" for directory in (*known, *unclear)]
    with pytest.raises(UsageError, match="These layouts are read") as error:
        find_samples(*names)
    snippet = str(error.value).partition("ignore:\n")[2].partition("These layouts")[0]
    labels = yaml.safe_load(snippet)["data"]["labels"]
    assert labels == dict.fromkeys(unclear, "LABEL")

    (samples,) = find_samples(labels=dict.fromkeys(labels, "good")).values()
    assert {name: label[1] for name, label in samples.items()} == dict.fromkeys(names, False)


def test_configured_labels_override_the_layout(find_samples, root):
    directories = ["A", "B", "Prüfung", "test/good", "test/B", "old", "outlines/B", "tuning/A"]
    labels = {"a": "good", "B": "sink mark", "test\\b\\": "OK", "prüfung": "test/good"}
    labels |= {"old": "ignore", "outlines": "mask", "tuning": "validation"}
    samples = find_samples(*(f"{name}/0.png" for name in directories), labels=labels)["line"]
    assert samples["B/0.png"] == ("test", True, "outlines/B/0.png")
    assert get_readings(root, labels) == [
        "A: 1 good (train)",
        "B: 1 defective (test, sink mark)",
        "Prüfung: 1 good (test)",
        "old: 1 ignored",
        "outlines: 1 mask",
        "test/B: 1 good (test)",
        "test/good: 1 good (test)",
        "tuning/A: 1 good (validation)",
    ]


def test_configured_labels_keep_or_drop_a_category(find_samples):
    labels = {"hole_punch": "category", "old": "ignore"}
    names = ["hole_punch/a.png", "nut/a.png", "old/a.png", "old/nut/good/a.png"]
    assert list(find_samples(*names, labels=labels)) == ["hole_punch", "nut"]


@pytest.mark.parametrize("value", ["LABEL", "goood", "1", ""])
def test_unclear_configured_label_is_refused(find_samples, value):
    with pytest.raises(UsageError, match=r"data\.labels\.a must be good, defective"):
        find_samples("a/0.png", labels={"a": value})


def test_ambiguity_in_another_category_does_not_stop_a_selected_one(root):
    for name in ("nut/good/a.png", "bolt/train/unsorted/a.png"):
        write_file(root / name, PHOTO)
    assert [category.name for category in find_categories(str(root), ["nut"])] == ["nut"]


@pytest.mark.parametrize("names", [["notes.txt"], ["train/cat/a.png"], ["test/a.png"]])
def test_unknown_layout_is_refused(find_samples, names):
    with pytest.raises(FaultlineError, match="These layouts are read"):
        find_samples(*names)
