"""Look-up of the image file that a name in a label file or a table refers to."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from seedline.models.errors import InputError
from seedline.models.germination.annotations.types import ImageAnnotations
from seedline.models.io.images import IMAGE_SUFFIXES


class ImageIndex:
    """Image files indexed by stem.

    A name in a label file may be a path on another computer, have no directory, or have an outdated suffix.
    """

    def __init__(self, files: Iterable[Path]) -> None:
        self.paths = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
        self._paths_by_stem: defaultdict[str, list[Path]] = defaultdict(list)
        for path in self.paths:
            self._paths_by_stem[_normalize_name(path.stem)].append(path)

    def match_annotations(self, images: Sequence[ImageAnnotations]) -> Iterator[tuple[Path | None, ImageAnnotations]]:
        """Yield each element of `images` with the path of its image, or with None if there is no such image.

        A name that is a valid path relative to the label file is used as it is. No other name in the same label file
        is then matched to that image.
        """
        exact_paths = [_resolve_exact_path(annotations) for annotations in images]
        matched = {
            (annotations.label_file, _split_path(path))
            for annotations, path in zip(images, exact_paths, strict=True)
            if path
        }
        for annotations, exact_path in zip(images, exact_paths, strict=True):
            label_file = annotations.label_file
            candidates = filter(None, (self.find_image(name, label_file) for name in annotations.image_names))
            unmatched = (path for path in candidates if (label_file, _split_path(path)) not in matched)
            yield exact_path or next(unmatched, None), annotations

    def find_image(self, name: str, referring_file: Path) -> Path | None:
        """Return the image that `name` refers to, or None if no image has its stem.

        Among images with the same stem, choose the one whose directories best match those in `name`, and then those of
        `referring_file`. A tie raises InputError.
        """
        name_path = PurePosixPath(_normalize_name(name.replace("\\", "/")))
        candidates = self._paths_by_stem.get(
            name_path.stem if name_path.suffix in IMAGE_SUFFIXES else name_path.name, []
        )
        if len(candidates) < 2:
            return candidates[0] if candidates else None
        referring_parts = _split_path(referring_file)

        def compute_similarity(path: Path) -> tuple[int, ...]:
            directories = _split_path(path)[:-1]
            return (
                _count_common_prefix(directories[::-1], name_path.parts[-2::-1]),
                _count_common_prefix(directories, referring_parts),
                # images/val/ matches both labels/val/ and instances_val.json
                sum(1 for part in directories if part in referring_parts or part in referring_parts[-1]),
                -len(directories),
                _normalize_name(path.name) == name_path.name,
            )

        best, second = sorted(candidates, key=compute_similarity, reverse=True)[:2]
        if compute_similarity(best) == compute_similarity(second):
            raise InputError(
                f"{referring_file}: {name!r} could be {best} or {second}. Rename one, or add its directory to the name."
            )
        return best


def _resolve_exact_path(annotations: ImageAnnotations) -> Path | None:
    path = annotations.label_file.parent / annotations.image_names[0].replace("\\", "/")
    is_image = path.suffix.lower() in IMAGE_SUFFIXES and os.path.isfile(path)  # noqa: PTH113 - Path.is_file can raise
    return path if is_image else None


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _split_path(path: Path) -> tuple[str, ...]:
    return Path(_normalize_name(os.path.abspath(path))).parts  # noqa: PTH100


def _count_common_prefix(first: tuple[str, ...], second: tuple[str, ...]) -> int:
    mismatches = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(mismatches, min(len(first), len(second)))
