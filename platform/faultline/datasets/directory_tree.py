"""Divides a data set's directories into categories, and labels each directory."""

from collections import defaultdict
from collections.abc import Set
from typing import NamedTuple

from faultline.datasets.labels import Meaning, Role, Vocabulary, normalize_name
from faultline.datasets.listing import DirectoryPath, Listing
from faultline.datasets.mask_files import is_mask_file
from faultline.datasets.samples import Split

_LABEL_ROLES: tuple[Role, ...] = ("good", "defective")


class DirectoryLabel(NamedTuple):
    role: Role
    split: Split | None
    defect_type: str | None
    subdirectories: tuple[str, ...]  # see ImageKey
    depth: int  # how many names of the path determine the label


class _LayoutRoot(NamedTuple):
    path: DirectoryPath
    is_labelled: bool  # False if only a mask directory defines it


class DirectoryTree:
    def __init__(self, listing: Listing, vocabulary: Vocabulary) -> None:
        self._listing, self._vocabulary = listing, vocabulary
        self._meanings: dict[DirectoryPath, Meaning] = {}
        self._child_meanings: dict[DirectoryPath, list[Meaning]] = {}

    def group_directories(
        self, annotation_roots: Set[DirectoryPath]
    ) -> dict[DirectoryPath, list[DirectoryPath]]:
        """Maps the path of each category to the directories that hold its images."""
        owners = {path: self._find_layout_root(path) for path in self._listing.images}
        label_roots = {owner.path for owner in owners.values() if owner and owner.is_labelled}
        mask_roots = {owner.path for owner in owners.values() if owner and not owner.is_labelled}
        # Masks and annotations define a category only outside those that labels define.
        other_roots = {
            root
            for root in mask_roots | annotation_roots
            if label_roots.isdisjoint(_list_prefixes(root))
        }
        roots = {self._strip_containers(root, other_roots) for root in label_roots} | other_roots
        if not roots and () in self._listing.images:
            roots = {()}

        groups = defaultdict(list)
        for path, owner in owners.items():
            enclosing = [p for p in _list_prefixes(owner.path if owner else path) if p in roots]
            if enclosing:
                groups[enclosing[-1]].append(path)
            elif path and all(
                self.get_meaning(p).role != "ignored" for p in _list_prefixes(path)[1:]
            ):
                groups[path[:1]].append(path)
        return groups

    def get_meaning(self, path: DirectoryPath) -> Meaning:
        if path not in self._meanings:
            self._meanings[path] = self._resolve_meaning(path)
        return self._meanings[path]

    def has_layout(self, root: DirectoryPath) -> bool:
        """Whether a child of `root` names a split or a label."""
        return any(map(_is_split_or_label, self._list_child_meanings(root)))

    def label_directory(self, root: DirectoryPath, path: DirectoryPath) -> DirectoryLabel:
        """Combines the meanings of the names from the category's `root` down to `path`."""
        paths = _list_prefixes(path)[len(root) + 1 :]
        meanings = {prefix: self.get_meaning(prefix) for prefix in paths}
        split = next((meaning.split for meaning in meanings.values() if meaning.split), None)
        subdirectories = tuple(
            normalize_name(prefix[-1])
            for prefix, meaning in meanings.items()
            if meaning.role not in ("neutral", "mask")
            and (meaning.role != "defective" or meaning.is_configured)
        )
        role, defect_type, deciding_path = self._decide_role(root, meanings, split)
        return DirectoryLabel(role, split, defect_type, subdirectories, len(deciding_path or path))

    def _decide_role(
        self, root: DirectoryPath, meanings: dict[DirectoryPath, Meaning], split: Split | None
    ) -> tuple[Role, str | None, DirectoryPath | None]:
        def find_paths(*roles: Role) -> list[DirectoryPath]:
            return [path for path, meaning in meanings.items() if meaning.role in roles]

        non_image_roles: tuple[Role, ...] = ("ignored", "mask")
        for role in non_image_roles:
            if paths := find_paths(role):
                return role, None, paths[0]
        if labelled := find_paths(*_LABEL_ROLES):
            if configured := [path for path in labelled if meanings[path].is_configured]:
                labelled = configured[-1:]
            path, meaning = labelled[0], meanings[labelled[0]]
            if any(meanings[other].role != meaning.role for other in labelled):
                return "ambiguous", None, labelled[-1]
            types = [p for p in find_paths("unknown") if p[:-1] == path and _is_type_name(p[-1])]
            if meaning.role == "defective" and not meaning.defect_type and types:
                return "defective", types[0][-1], types[0]
            return meaning.role, meaning.defect_type, path
        if paths := find_paths("ambiguous"):
            return "ambiguous", None, paths[0]
        for path in find_paths("unknown"):
            if self._is_defect_type(root, path, split):
                return "defective", path[-1], path
        if paths := find_paths("unknown"):
            return "unknown", paths[0][-1], paths[0]
        return "neutral", None, None

    def _is_defect_type(
        self, root: DirectoryPath, path: DirectoryPath, split: Split | None
    ) -> bool:
        """Whether a known layout makes the directory with an unknown name a defect type."""
        siblings = self._list_child_meanings(path[:-1])
        has_good_sibling = any(meaning.role == "good" for meaning in siblings)
        if self.get_meaning(path).suggests_defect and (split or has_good_sibling):
            return True
        if split:  # MVTec AD, where another split may be the one with a good directory
            same_paths = ((*root, name, path[-1]) for name in self._listing.children[root])
            return has_good_sibling or any(
                other[-1] in self._listing.children[other[:-1]]
                and self.get_meaning(other[:-1]).split
                and any(meaning.role == "good" for meaning in self._list_child_meanings(other[:-1]))
                for other in same_paths
            )
        # anomalib's Folder layout, which its mask/ or normal_test/ directory identifies
        return has_good_sibling and any(
            meaning.role == "mask" or meaning[:2] == ("good", "test") for meaning in siblings
        )

    def _find_layout_root(self, path: DirectoryPath) -> _LayoutRoot | None:
        """Returns the directory above the first one in `path` that names a split, label or mask."""
        for prefix in _list_prefixes(path)[1:]:
            meaning = self.get_meaning(prefix)
            if meaning.role == "ignored":
                break
            if meaning.role == "category":
                return _LayoutRoot(prefix, True)
            if _is_split_or_label(meaning) or meaning.role == "mask":
                root, names = prefix[:-1], [normalize_name(name) for name in prefix]
                if names[-3:-1] == ["data", "images"]:  # VisA
                    root = root[:-2]
                elif names[-2:] == ["data", "masks"]:
                    root = root[:-1]
                return _LayoutRoot(root, meaning.role != "mask")
        return None

    def _strip_containers(self, root: DirectoryPath, targets: Set[DirectoryPath]) -> DirectoryPath:
        """Returns `root` without trailing containers such as images/, if that is in `targets`."""
        path = root
        while path and self.get_meaning(path).role == "neutral":
            path = path[:-1]
            if path in targets:
                return path
        return root

    def _resolve_meaning(self, path: DirectoryPath) -> Meaning:
        """Corrects the meaning of a name by its context: a product may be called "mask"."""
        meaning = self._parse_name(path)
        if meaning.is_configured:
            return meaning
        name, siblings = normalize_name(path[-1]), self._listing.children[path[:-1]]
        if name == "xyz" and "rgb" in map(normalize_name, siblings):  # MVTec 3D-AD's point clouds
            return Meaning("ignored")
        if name == "calibration" and self._has_split_child(path[:-1]):
            return Meaning("ignored")
        is_in_layout = any(
            _is_split_or_label(self.get_meaning(prefix)) for prefix in _list_prefixes(path[:-1])[1:]
        )
        if meaning.role == "mask":
            sibling_paths = ((*path[:-1], sibling) for sibling in siblings)
            is_beside_layout = any(
                self.get_meaning(sibling).role in ("neutral", *_LABEL_ROLES)
                for sibling in sibling_paths
                if self._parse_name(sibling).role != "mask"
            )
            if name not in ("label", "labels") and (is_in_layout or is_beside_layout):
                return meaning
            is_mask = is_mask_file(self._listing.get_first_image(path).uri)
            return meaning if is_mask else Meaning("unknown")
        if _is_split_or_label(meaning) and not is_in_layout and self._has_own_layout(path, meaning):
            return Meaning("unknown")
        return meaning

    def _has_own_layout(self, path: DirectoryPath, meaning: Meaning) -> bool:
        children = {
            (*path, name): self._parse_name((*path, name)) for name in self._listing.children[path]
        }
        if meaning.role == "neutral":
            return self._has_split_child(path)
        roles = {child.role for child in children.values()}
        return (
            roles.issuperset(_LABEL_ROLES)
            or ("good" in roles and meaning.role == "defective")
            or any(
                self._parse_name((*child_path, name)).role in _LABEL_ROLES
                for child_path, child in children.items()
                if child.split
                for name in self._listing.children[child_path]
            )
        )

    def _has_split_child(self, path: DirectoryPath) -> bool:
        return any(self._parse_name((*path, name)).split for name in self._listing.children[path])

    def _parse_name(self, path: DirectoryPath) -> Meaning:
        return self._vocabulary.get_meaning((self._listing.name, *path))

    def _list_child_meanings(self, path: DirectoryPath) -> list[Meaning]:
        if path not in self._child_meanings:
            names = list(self._listing.children[path])
            self._child_meanings[path] = [self.get_meaning((*path, name)) for name in names]
        return self._child_meanings[path]


def _is_split_or_label(meaning: Meaning) -> bool:
    return meaning.role in _LABEL_ROLES or (meaning.role == "neutral" and meaning.split is not None)


def _is_type_name(name: str) -> bool:
    """False for a date or a serial number."""
    return sum(map(str.isalpha, name)) > sum(map(str.isdigit, name))


def _list_prefixes(path: DirectoryPath) -> list[DirectoryPath]:
    """From the empty path to `path` itself."""
    return [path[:depth] for depth in range(len(path) + 1)]
