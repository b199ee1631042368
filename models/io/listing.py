"""Discovery of data files and class directories."""

import itertools
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from seedline.models.errors import InputError

_SPLIT_NAMES = frozenset({"train", "training", "test", "check", "val", "valid", "validation"})
_SYSTEM_NAME_PREFIXES = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_LOT_NAME_PATTERN = re.compile(r"(lot|batch|day|session|run)[ _-]?\d.*", re.IGNORECASE)

PathLike = str | os.PathLike[str]


class FileType(NamedTuple):
    """A set of file suffixes, with a description for error messages."""

    suffixes: Collection[str]  # in lower case
    description: str  # a plural noun phrase

    def matches_name(self, name: str) -> bool:
        """Return whether the file `name` has one of the suffixes and is not a hidden or system file."""
        return _is_visible(name) and Path(name).suffix.lower() in self.suffixes


def to_path_list(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """Convert one path or several to a list of `Path`. Raise `InputError` if there is none."""
    result = [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
    if not result:
        raise InputError("The list of data paths is empty. Give at least one directory.")
    return result


def list_files(paths: Iterable[Path], file_type: FileType) -> list[Path]:
    """Return the files in `paths`, with each directory replaced by the files of `file_type` below it.

    A directory is searched to any depth, and its files are in natural order.
    """
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: there is no such file or directory.")
        if not path.is_dir():
            files.append(path)
            continue
        matches = []
        visited = set()
        for directory, subdirectories, names in os.walk(path, followlinks=True):
            real_path = os.path.realpath(directory)
            if real_path in visited:  # reached again through a symbolic link
                subdirectories.clear()
                continue
            visited.add(real_path)
            subdirectories[:] = sorted(filter(_is_visible, subdirectories))
            matches += [Path(directory, name) for name in names if file_type.matches_name(name)]
        if not matches:
            raise InputError(f"{path}: this directory holds no {file_type.description}.")
        files += sorted(matches, key=make_natural_sort_key)
    return files


def list_classes(directories: Iterable[Path], file_type: FileType) -> dict[str, list[Path]]:
    """Return the files of each class, by sorted class name. Names that differ only in letter case are one class.

    Each of `directories` is a class directory or a parent of class directories.
    """
    files_by_class: dict[str, list[Path]] = {}
    first_spellings: dict[str, str] = {}
    for directory in directories:
        for class_directory in _find_class_directories(directory, file_type):
            name = unicodedata.normalize("NFC", Path(os.path.abspath(class_directory)).name)  # noqa: PTH100
            class_name = first_spellings.setdefault(name.casefold(), name)
            files_by_class.setdefault(class_name, []).extend(list_files([class_directory], file_type))
    return {name: list(dict.fromkeys(paths)) for name, paths in sorted(files_by_class.items())}


def find_class_index(name: str, classes: Sequence[str]) -> int | None:
    """Return the index of `name` in `classes`, or None. An exact match takes priority over a case-insensitive one."""
    if name in classes:
        return classes.index(name)
    folded_name, *folded_classes = (unicodedata.normalize("NFKC", text).casefold() for text in (name, *classes))
    return folded_classes.index(folded_name) if folded_name in folded_classes else None


def make_natural_sort_key(path: Path) -> list[str | int]:
    """Return a case-insensitive sort key that compares digit runs as numbers, so that 9.png precedes 10.png."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path).lower()))]


def _find_class_directories(directory: Path, file_type: FileType) -> list[Path]:
    """Return `[directory]` if it holds one class, and otherwise its subdirectories."""
    if not directory.is_dir():
        raise InputError(f"{directory}: there is no such directory. Give a directory with one subdirectory per class.")
    entries = sorted(entry for entry in directory.iterdir() if _is_visible(entry.name))
    subdirectories = [entry for entry in entries if entry.is_dir()]
    if subdirectories and all(subdirectory.name.lower() in _SPLIT_NAMES for subdirectory in subdirectories):
        names = ", ".join(subdirectory.name for subdirectory in subdirectories)
        raise InputError(f"{directory}: {names} look like parts of a data set, not classes. Give the part to use.")
    if all(_LOT_NAME_PATTERN.fullmatch(subdirectory.name) for subdirectory in subdirectories):
        return [directory]
    direct_count = sum(1 for entry in entries if file_type.matches_name(entry.name))
    nested_count = sum(
        1 for subdirectory in subdirectories for _ in itertools.islice(subdirectory.rglob("*.*"), direct_count)
    )
    return [directory] if direct_count > nested_count else subdirectories


def _is_visible(name: str) -> bool:
    """Return False for hidden and system entries, and for the checkpoint directory of an interrupted training."""
    return not (name.startswith(_SYSTEM_NAME_PREFIXES) or name.endswith(".unfinished"))
