from faultline.datasets.layouts import find_categories
from faultline.datasets.validation import check_labels, select_training_images
from faultline.images.metadata import ImageMetadata
from tests.helpers import write_file


def test_problems_of_training_images_are_reported():
    metadata = {
        "a": ImageMetadata("1", 9, 9, None, 0.2),
        "copy": ImageMetadata("1", 9, 9, None, 0.2),
        "deep": ImageMetadata("2", 8, 9, 4000, 0.2),
        "black": ImageMetadata("3", 9, 9, None, 0.0),
        "broken": ImageMetadata(error="cut short"),
    }
    indices, findings = select_training_images(list(metadata), list(metadata.values()), 10)
    assert indices == [0, 2]
    assert {finding.kind: finding.files for finding in findings} == {
        "unreadable": ("broken: cut short",),
        "duplicate": ("copy is a again",),
        "blank": ("black",),
        "mixed sizes": (),
        "mixed bit depths": (),
    }


def test_deep_image_with_only_noise_is_blank():
    metadata = [
        ImageMetadata(str(high), 9, 9, high, 0.2, low=29_500, high=high)
        for high in (29_510, 30_000, 30_010)
    ]
    indices, (finding,) = select_training_images(["noise", "a", "b"], metadata, 10)
    assert (indices, finding.kind, finding.files) == ([1, 2], "blank", ("noise",))


def test_leaks_and_unpaired_masks_are_reported(tmp_path):
    for name in ("train/good/a", "test/good/a", "test/cut/b", "ground_truth/cut/c", "test/d"):
        write_file(tmp_path / f"{name}.png", b"x")
    (category,) = find_categories(str(tmp_path))
    metadata = {sample.file.uri: ImageMetadata(sample.file.uri[-5:]) for sample in category.samples}
    names = {finding.kind: finding.files[0][-5:] for finding in check_labels(category, metadata)}
    assert names == {
        "leak": "a.png",
        "missing mask": "b.png",
        "stray mask": "c.png",
        "unlabelled": "d.png",
    }
