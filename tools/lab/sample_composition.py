"""The results of `seedline classify`: the CSV table of seeds, and the class proportions of the sample."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.table import Table

from seedline.edge.reports.formatting import escape_text, format_count, format_percent
from seedline.models.classifier import SeedPrediction
from seedline.models.io.output import escape_csv_formula, open_csv_output
from seedline.models.statistics import estimate_proportion
from seedline.tools.output.terminal import build_table

MOSTLY_UNKNOWN_WARNING = "Most seeds are unlike the model's training seeds. Check --mm-per-px, the light and the focus."


class SampleComposition:
    """Seed counts by class. Unknown objects are counted separately, and clumps are excluded from all proportions."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._counts: Counter[str | None] = Counter(dict.fromkeys(classes, 0))  # the key None is for unknown objects
        self.image_count = 0
        self.empty_image_count = 0
        self.clump_count = 0

    @property
    def seed_count(self) -> int:
        """The number of single objects, including unknown ones."""
        return self._counts.total()

    @property
    def unknown_count(self) -> int:
        """The number of unknown objects."""
        return self._counts[None]

    def add_image(self, seeds: Sequence[SeedPrediction]) -> None:
        """Count the `seeds` of one image."""
        singles = [seed for seed in seeds if not seed.is_clump]
        self._counts.update(None if seed.is_unknown else seed.label for seed in singles)
        self.clump_count += len(seeds) - len(singles)
        self.image_count += 1
        if not seeds:
            self.empty_image_count += 1

    def to_json(self) -> dict[str, object]:
        """Return the document that `seedline classify --json` writes, without `runtime`."""

        def serialize_class(name: str | None) -> dict[str, float]:
            proportion = estimate_proportion(self._counts[name], self.seed_count)
            return {"seeds": self._counts[name], **(proportion.to_json() if proportion else {})}

        return {
            "format": 1,
            "photographs": self.image_count,
            "without_seed": self.empty_image_count,
            "seeds": self.seed_count,
            "clumps": self.clump_count,
            "classes": {name: serialize_class(name) for name in self._counts if name is not None},
            "unknown": serialize_class(None),
        }

    def build_table(self) -> Table:
        """Return a terminal table of the classes, the most frequent first."""
        rows = [
            (
                escape_text(name or "Unknown objects"),
                f"{count:,}",
                format_percent(proportion.fraction),
                f"{format_percent(proportion.low)} to {format_percent(proportion.high)}",
            )
            for name, count in self._counts.most_common()
            if (proportion := estimate_proportion(count, self.seed_count))
        ]
        return build_table(("Class", "Seeds", "Fraction", "95% interval"), rows)

    def format_totals(self) -> str:
        """Return a sentence with the numbers of seeds, images, empty images and clumps."""
        totals = f"{format_count(self.seed_count, 'seed')} in {format_count(self.image_count, 'image')}"
        empty_images = f"; none in {self.empty_image_count:,}" if self.empty_image_count else ""
        clumps = f" Not counted: {format_count(self.clump_count, 'clump')}." if self.clump_count else ""
        return f"{totals}{empty_images}.{clumps}"


def record_predictions(
    paths: Sequence[Path], predictions: Iterable[list[SeedPrediction]], classes: Sequence[str], csv_path: Path | None
) -> SampleComposition:
    """Count the `predictions` for each of `paths`, and write them to `csv_path` if it is given.

    An image without a seed gets one CSV row with an empty label.
    """
    header = ["file", "label", *(f"p_{name}" for name in classes), "x_px", "y_px", "clump", "unknown"]
    composition = SampleComposition(classes)
    with open_csv_output(csv_path, header) as write_rows:
        for path, seeds in zip(paths, predictions, strict=True):
            rows = [_format_csv_cells(seed) for seed in seeds] or [[""] * (len(header) - 1)]
            write_rows((escape_csv_formula(str(path)), *row) for row in rows)
            composition.add_image(seeds)
    return composition


def _format_csv_cells(seed: SeedPrediction) -> list[str]:
    return [
        escape_csv_formula(seed.label),
        *(f"{probability:.5f}" for probability in seed.probabilities),
        f"{seed.x_px:.1f}",
        f"{seed.y_px:.1f}",
        "1" if seed.is_clump else "0",
        f"{seed.unknown_probability:.5f}",
    ]
