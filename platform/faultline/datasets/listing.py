"""The files below a data set's root."""

from collections import defaultdict
from pathlib import PurePosixPath

from faultline import filesystem
from faultline.datasets.labels import Vocabulary, normalize_name
from faultline.datasets.samples import is_image, is_visible
from faultline.filesystem import FileInfo

DirectoryPath = tuple[str, ...]  # the names of the directories from the root down

_ANNOTATION_SUFFIXES = (".csv", ".json", ".txt", ".xml", ".yaml", ".yml", ".names")


class Listing:
    def __init__(self, root: str, vocabulary: Vocabulary) -> None:
        self.root = root
        self.images: dict[DirectoryPath, list[FileInfo]] = {}
        self.documents: dict[DirectoryPath, list[FileInfo]] = {}  # that may hold annotations
        self.children: dict[DirectoryPath, set[str]] = defaultdict(set)  # with images below them
        for file in sorted(filesystem.walk_files(root, is_visible)):
            if is_image(file.uri):
                self.images.setdefault(self.get_directory(file.uri), []).append(file)
            elif file.uri.lower().endswith(_ANNOTATION_SUFFIXES) and is_visible(file.uri):
                self.documents.setdefault(self.get_directory(file.uri), []).append(file)
        for path in list(self.documents):
            prefixes = ((self.name, *path[:depth]) for depth in range(1, len(path) + 1))
            if any(vocabulary.get_meaning(prefix).role == "ignored" for prefix in prefixes):
                del self.documents[path]
        for path in self.images:
            for depth, name in enumerate(path):
                self.children[path[:depth]].add(name)

    @property
    def name(self) -> str:
        return PurePosixPath(self.root).name

    def get_directory(self, uri: str) -> DirectoryPath:
        return tuple(uri[len(self.root) + 1 :].split("/")[:-1])

    def get_first_image(self, path: DirectoryPath) -> FileInfo:
        """Returns the first image in or below `path`."""
        while path not in self.images:
            path = (*path, min(self.children[path]))
        return self.images[path][0]


def get_name(uri: str) -> str:
    """Returns the file's name, normalized for comparison."""
    return normalize_name(uri.rpartition("/")[2])


def get_stem(uri: str) -> str:
    """Returns the file's name without its extension, normalized for comparison."""
    return get_name(uri).rpartition(".")[0]
