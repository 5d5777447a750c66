import tempfile
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from faultline import filesystem
from faultline.workflows.scoring import archive

relative_directories = st.lists(st.sampled_from(["a", "b", "excluded"]), max_size=3).map("/".join)


@given(st.dictionaries(relative_directories, st.integers(0, 7), max_size=6))
def test_the_parallel_listing_equals_the_sequential_one(file_counts):
    def should_descend(directory):
        return not directory.endswith("/excluded")

    with tempfile.TemporaryDirectory() as root, patch.object(archive, "_PAGE_SIZE", 3):
        for directory, count in file_counts.items():
            for n in range(count):
                filesystem.write_bytes(f"{root}/{directory}/{n}.png", b"", durable=False)
        pages = list(archive.walk_in_parallel(root, should_descend, pytest.fail))
        expected = sorted(filesystem.walk_files(root, should_descend))
    assert sorted(file for page in pages for file in page) == expected
    assert all(len({file.uri.rpartition("/")[0] for file in page}) == 1 for page in pages)
