"""Each export format gives the label, the defect type and the mask."""

import base64
import json

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from faultline.datasets.annotations.yolo import _parse_yaml_names
from faultline.datasets.layouts import find_categories
from faultline.datasets.masks import read_mask
from faultline.errors import FaultlineError, ImageError
from faultline.images.decode import to_png
from tests.helpers import write_file

SIZE = (100, 80)
PHOTO = to_png(np.random.default_rng(0).integers(0, 256, (80, 100, 3), np.uint8))
EXPECTED_MASK = np.zeros((80, 100), bool)
EXPECTED_MASK[20:60, 10:70] = True
CORNERS = [[10, 20], [70, 20], [70, 60], [10, 60]]
RUNS = [820, *[40] * 119, 2420]
YOLO_BOX = "1 0.4 0.5 0.6 0.5\n"


def make_coco(good="a.jpg", defective="b.jpg", class_name="crack", **geometry):
    return {
        "images": [
            {"id": index, "file_name": name, "width": 100, "height": 80}
            for index, name in enumerate((good, defective))
        ],
        "categories": [{"id": 0, "name": "parts"}, {"id": 1, "name": class_name}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [10, 20, 60, 40], **geometry}],
    }


def make_labelme(image_path="b.jpg", **shape):
    shapes = [{"label": "crack", **shape}] if shape else []
    return {"shapes": shapes, "imagePath": image_path, "imageWidth": 100, "imageHeight": 80}


def read_category(root, image_directory, documents, labels=None):
    """Writes the images a.jpg and b.jpg, and `documents`."""
    for name in ("a.jpg", "b.jpg"):
        write_file(root / image_directory / name, PHOTO)
    for name, content in documents.items():
        content = json.dumps(content) if isinstance(content, dict) else content
        write_file(root / name, content.encode() if isinstance(content, str) else content)
    (category,) = find_categories(str(root), labels=labels)
    assert category.name == root.name
    return category


LABELME_BOX = make_labelme(shape_type="rectangle", points=[[70, 60], [10, 20]])
PATCH = base64.b64encode(to_png(np.ones((40, 60), np.uint8))).decode()
VOC = """<annotation><filename>b.jpg</filename><size><width>100</width><height>80</height></size>
<object><name>crack</name><bndbox><xmin>10</xmin><ymin>20</ymin><xmax>70</xmax><ymax>60</ymax>
</bndbox></object></annotation>"""
CVAT = """<annotations><image name="a.jpg" width="100" height="80"/>
<image name="b.jpg" width="100" height="80">
<polygon label="crack" points="10,20;70,20;70,60;10,60"/></image></annotations>"""
EXPORTS = {
    "COCO box": ("", {"coco.json": make_coco(segmentation=[])}),
    "COCO polygon from CVAT": (
        "images/default",
        {
            "annotations/instances_default.json": make_coco(
                bbox=[0, 0, 9, 9], segmentation=[np.ravel(CORNERS).tolist()]
            )
        },
    ),
    "COCO runs from Label Studio": (
        "images",
        {
            "result.json": make_coco(
                "C:\\export\\images\\a.jpg", "../../upload/b.jpg", segmentation={"counts": RUNS}
            )
        },
    ),
    "COCO compressed runs in UTF-16": (
        "images",
        {
            "annotations.json": json.dumps(
                make_coco(segmentation={"counts": "di0X1X1" + "0" * 117 + "\\Z2"})
            ).encode("utf-16")
        },
    ),
    "YOLO box": (
        "images",
        {"labels/a.txt": "", "labels/b.txt": YOLO_BOX, "data.yaml": "names: ['dent', 'crack']"},
    ),
    "YOLO polygon": (
        "images",
        {
            "labels/b.txt": "\ufeff1 .1 .25 .7 .25 .7 .75 .1 .75\r\n\r\n",
            "classes.txt": "dent\r\ncrack\r\n",
        },
    ),
    "YOLO from CVAT": (
        "obj_train_data",
        {"obj_train_data/b.txt": YOLO_BOX, "obj.names": "dent\ncrack\n", "train.txt": "b.jpg"},
    ),
    "labelme box": ("", {"a.json": make_labelme("a.jpg"), "b.json": LABELME_BOX}),
    "labelme polygon, renamed": ("", {"b.json": make_labelme("old.jpg", points=CORNERS)}),
    "labelme mask": (
        "images",
        {
            "annotations/b.json": make_labelme(
                "..\\images\\b.jpg", shape_type="mask", points=[[10, 20], [69, 59]], mask=PATCH
            )
        },
    ),
    "Pascal VOC": ("JPEGImages", {"Annotations/b.xml": VOC}),
    "CVAT": ("images", {"annotations.xml": CVAT}),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_export_gives_label_type_and_mask(tmp_path, export):
    good, defective = read_category(tmp_path, *EXPORTS[export]).samples
    assert (good.split, good.defective, good.mask) == ("train", False, None)
    assert (defective.split, defective.defective, defective.defect_type) == ("test", True, "crack")
    mask = read_mask(defective, SIZE)
    outline_pixels = 101 if "polygon" in export or export == "CVAT" else 0
    assert mask[EXPECTED_MASK].all() and mask.sum() - EXPECTED_MASK.sum() <= outline_pixels
    assert np.array_equal(read_mask(defective, (200, 160), (50, 40)), EXPECTED_MASK[::2, ::2])


@pytest.mark.parametrize(
    ("image_directory", "document", "content"),
    [
        ("{}", "{}/_annotations.coco.json", make_coco()),
        ("{}2017", "annotations/instances_{}2017.json", make_coco()),
        ("images/{}", "annotations/{}.json", make_coco()),
        ("images/{}", "labels/{}/b.txt", YOLO_BOX),
        ("{}/images", "{}/labels/b.txt", YOLO_BOX),
        ("{}", "{}/b.json", LABELME_BOX),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_export_keeps_its_splits(tmp_path, image_directory, document, content):
    for name in ("train", "val", "test"):
        documents = {document.format(name): content}
        category = read_category(tmp_path, image_directory.format(name), documents)
    assert [(sample.split, sample.defective) for sample in category.samples] == [
        (split, defective)
        for split in ("test", "train", "validation")
        for defective in (False, True)
    ]


def test_image_that_coco_omits_is_not_learned_as_good(tmp_path):
    category = read_category(tmp_path, "", {"coco.json": make_coco(), "c.jpg": PHOTO})
    assert category.unlabelled_uris == [f"{tmp_path}/c.jpg"]


@pytest.mark.parametrize(
    ("class_name", "labels", "expected"),
    [
        ("OK", None, (False, None)),
        ("defect", None, (True, None)),
        ("bottle", {"bottle": "ignore"}, (False, None)),
        ("R1", {"r1": "crack"}, (True, "crack")),
    ],
)
def test_class_name_is_interpreted_as_a_label(tmp_path, class_name, labels, expected):
    documents = {"coco.json": make_coco(class_name=class_name)}
    _, sample = read_category(tmp_path, "", documents, labels).samples
    assert (sample.defective, sample.defect_type) == expected


@pytest.mark.parametrize(
    ("image_directory", "documents", "expected_message"),
    [
        ("", {"coco.json": json.dumps(make_coco())[:-30]}, "coco.json is not a valid COCO file"),
        ("", {"coco.json": make_coco(category_id=7)}, "'7' is missing"),
        ("", {"coco.json": make_coco("x.jpg", "y.jpg")}, "no image that it names"),
        ("", {"coco.json": make_coco(class_name="good weld")}, '"good weld": LABEL'),
        ("", {"b.json": make_labelme(points=[[1, float("nan")]])}, "not finite"),
        (
            "train",
            {"train/_annotations.csv": "b.jpg,crack"},
            "not in a supported annotation format",
        ),
        ("good", {"good/b.json": LABELME_BOX}, "whose directory says good"),
        ("images", {"labels/b.txt": "1 40 40 60 40"}, "coordinates from 0 to 1"),
    ],
)
def test_invalid_export_is_refused_with_the_cause(
    tmp_path, image_directory, documents, expected_message
):
    with pytest.raises(FaultlineError, match=expected_message):
        read_category(tmp_path, image_directory, documents)


def test_camera_sidecars_are_not_annotations(tmp_path):
    sidecars = {"a.json": {"exposure": 4}, "b.json": "{", "a.txt": "gain 4", "b.xml": "<frame/>"}
    assert [s.defective for s in read_category(tmp_path, "", sidecars).samples] == [False, False]


def test_annotations_in_an_ignored_directory_are_not_read(tmp_path):
    documents = {"old/coco.json": make_coco("x.jpg", "y.jpg")}
    assert len(read_category(tmp_path, "", documents, {"old": "ignore"}).samples) == 2


def test_circles_and_points_are_drawn(tmp_path):
    document = make_labelme(shape_type="circle", points=[[50, 40], [50, 60]])
    document["shapes"].append({"label": "crack", "shape_type": "point", "points": [[5, 5]]})
    _, sample = read_category(tmp_path, "", {"b.json": document}).samples
    mask = read_mask(sample, SIZE)
    assert mask[5, 5] and mask[15:].sum() == pytest.approx(np.pi * 20**2, rel=0.06)
    with pytest.raises(ImageError, match="the mask is 100×80, but the upright image is 80×100"):
        read_mask(sample, SIZE[::-1])


@given(
    names=st.lists(st.from_regex(r"[a-zé]{1,8}([ _-][a-z0-9]{1,8})?", fullmatch=True), min_size=1),
    is_mapping=st.booleans(),
    default_flow_style=st.sampled_from([False, None]),
)
def test_yolo_class_names_are_read_as_yaml_reads_them(names, is_mapping, default_flow_style):
    expected = dict(enumerate(names))
    document = {"nc": len(names), "names": expected if is_mapping else names, "train": "images"}
    text = yaml.dump(document, default_flow_style=default_flow_style, allow_unicode=True)
    assert _parse_yaml_names(text.replace("\nnc:", "  # classes\n\n# count\nnc:")) == expected


@pytest.mark.parametrize("start", ["", "realiad_256", "realiad_256/usb"])
def test_real_iad_views_are_labelled_by_the_split_file(tmp_path, start):
    entries = [
        ("train", "OK", "OK/S0001/usb_0001_OK_C1.jpg", None),
        ("test", "OK", "OK/S0002/usb_0002_OK_C1.jpg", None),
        ("test", "AK", "NG/AK/S0001/usb_0001_NG_AK_C1.jpg", "NG/AK/S0001/usb_0001_NG_AK_C1.png"),
        ("test", "OK", "NG/AK/S0001/usb_0001_NG_AK_C2.jpg", None),
    ]
    directory = tmp_path / "realiad_256/usb"
    document = {"meta": {"prefix": "usb/", "normal_class": "OK"}, "train": [], "test": []}
    for split, label, image, mask in entries:
        document[split].append({"anomaly_class": label, "image_path": image, "mask_path": mask})
        write_file(directory / image, PHOTO)
    write_file(directory / entries[2][3], to_png(EXPECTED_MASK))
    write_file(tmp_path / "realiad_jsons/realiad_jsons/usb.json", json.dumps(document).encode())

    (category,) = find_categories(str(tmp_path / start))
    assert category.name == "usb" and not category.unmatched_masks
    assert {(s.split, s.defect_type or "OK", s.file.uri, s.mask) for s in category.samples} == {
        (split, label, f"{directory}/{image}", mask and f"{directory}/{mask}")
        for split, label, image, mask in entries
    }
