"""Finds the categories of a data set, with their labelled images."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from faultline import filesystem
from faultline.datasets.annotations.discovery import find_annotations
from faultline.datasets.directory_tree import DirectoryTree
from faultline.datasets.labelling import CategoryLabeller
from faultline.datasets.labels import Vocabulary, format_label_help
from faultline.datasets.listing import DirectoryPath, Listing
from faultline.datasets.manifest import is_manifest, read_manifest
from faultline.datasets.samples import CategoryDataset
from faultline.errors import FaultlineError, NotFoundError, UsageError

LAYOUTS_HELP = """\
These layouts are read, for one category or for a directory of categories:
  NAME/*.png                       only good images
  NAME/good/, NAME/bad/            also OK, normal, gut; NG, NOK, defective, schlecht; in any case
  NAME/train/good/                 MVTec AD and its relatives, with optional train/<type>/,
                                   test/<type>/, validation/<type>/ and ground_truth/<type>/
  x.png beside x_mask.png          or images/ beside masks/; a blank mask means good
  COCO, YOLO, labelme, VOC, CVAT   an export's directory; an image without objects is good
  manifest.csv, or any .csv named  columns: image, label; optional: category, split, mask"""

_MANIFEST_PATHS = ("manifest.csv", "split_csv/1cls.csv")
_MAX_LISTED_REASONS = 3


def find_categories(
    data: str, category_names: Sequence[str] = (), labels: Mapping[str, str] | None = None
) -> list[CategoryDataset]:
    """Returns the categories in `category_names`, or all. `labels` is the setting data.labels.

    Raises UsageError, with the mapping to add to `labels`, where a label would be a guess.
    """
    root, vocabulary = filesystem.normalize_uri(data), Vocabulary(labels or {})
    if is_manifest(root):
        datasets = read_manifest(root, root.rpartition("/")[0], vocabulary)
    elif path := next((p for p in _MANIFEST_PATHS if filesystem.stat_file(f"{root}/{p}")), None):
        datasets = read_manifest(f"{root}/{path}", root, vocabulary)
    else:
        datasets = _scan_directories(root, category_names, vocabulary)
    _check_category_names(root, category_names, [dataset.name for dataset in datasets])
    datasets = [d for d in datasets if not category_names or d.name in category_names]
    if not any(dataset.samples for dataset in datasets):
        problem = "has no labelled image" if filesystem.path_exists(root) else "does not exist"
        raise FaultlineError(f"{filesystem.redact_credentials(root)} {problem}.\n{LAYOUTS_HELP}")
    return sorted(datasets, key=lambda dataset: dataset.name)


def _scan_directories(
    root: str, category_names: Sequence[str], vocabulary: Vocabulary
) -> list[CategoryDataset]:
    """A category outside `category_names` is returned without samples."""
    listing = Listing(root, vocabulary)
    tree, annotations = DirectoryTree(listing, vocabulary), find_annotations(listing)
    groups = tree.group_directories(annotations.roots)
    datasets = []
    unclear_names: dict[str, str] = {}
    for path, name in _name_categories(groups, listing.name).items():
        if category_names and name not in category_names:
            datasets.append(CategoryDataset(name))
            continue
        labeller = CategoryLabeller(listing, tree, vocabulary, annotations, path, groups[path])
        datasets.append(dataset := labeller.build_dataset(name))
        unclear_names |= labeller.unclear_names
        is_bare = (
            path and not tree.has_layout(path) and not any(s.defective for s in dataset.samples)
        )
        if is_bare and tree.get_meaning(path).suggests_defect:
            reason = f"{'/'.join(path)}/ is named like a defect, not like a product"
            siblings = (p for p in groups if p[:-1] == path[:-1] and not tree.has_layout(p))
            unclear_names |= {"/".join(sibling): reason for sibling in siblings if sibling}
    if unclear_names:
        reasons = "; ".join(list(dict.fromkeys(unclear_names.values()))[:_MAX_LISTED_REASONS])
        message = f"The labels in {root} are unclear: {reasons}."
        lines = [message, format_label_help(unclear_names), LAYOUTS_HELP]
        raise UsageError(filesystem.redact_credentials("\n".join(lines)))
    return datasets


def _name_categories(paths: Iterable[DirectoryPath], root_name: str) -> dict[DirectoryPath, str]:
    """Names each category after its directory, or after its path if that name is not unique."""
    names = {path: path[-1] if path else root_name for path in paths}
    counts = Counter(names.values())
    return {p: name if counts[name] == 1 else "/".join(p) or name for p, name in names.items()}


def _check_category_names(root: str, requested: Sequence[str], found: Sequence[str]) -> None:
    if found and (missing := sorted(set(requested) - set(found))):
        raise NotFoundError(
            f"No category {missing[0]!r} in {filesystem.redact_credentials(root)}. It has: "
            f"{', '.join(sorted(found))}."
        )
