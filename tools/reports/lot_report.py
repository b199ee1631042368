"""A machine's lots and their reports, for the Python API, the command line and the console."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from seedline.edge.records.database import DATABASE_FILE_NAME
from seedline.edge.records.reader import CROP_KINDS, LotSummary, StoredCrop, open_records
from seedline.edge.reports.export import JsonObject, format_report_csv, serialize_report
from seedline.edge.reports.formatting import make_file_stem
from seedline.edge.reports.lot_statistics import LotStatistics, read_lot_statistics
from seedline.edge.reports.purity import PurityInterval, estimate_purity
from seedline.edge.settings.profile import load_profile
from seedline.edge.settings.services import ServiceSettings
from seedline.edge.settings.station import StationProfile
from seedline.models.io.output import check_outputs_distinct
from seedline.tools.reports.lot_html import render_lot_html

# Both are for each kind of crop.
_GALLERY_SIZE = 16
_MAX_GALLERY_CANDIDATES = 400


@dataclass(frozen=True, slots=True)
class LotReport:
    """A snapshot of one lot's records, which can be rendered as HTML, JSON or CSV."""

    statistics: LotStatistics
    gallery: dict[str, list[StoredCrop]] = field(repr=False)  # sampled crops, by kind: accepted, rejected or unsure

    @property
    def file_stem(self) -> str:
        """An ASCII name for the lot that is safe in a file name, a URL or an HTTP header."""
        return make_file_stem(self.statistics.lot.lot)

    def to_html(self) -> str:
        """Render the report as one self-contained HTML document."""
        return render_lot_html(self.statistics, self.gallery)

    def to_json(self) -> JsonObject:
        """Return the document that `seedline report --json` writes, as a dictionary."""
        return serialize_report(self.statistics)

    def to_csv(self) -> str:
        """Return the table that `seedline report --csv` writes."""
        return format_report_csv(self.statistics)


def build_lot_report(profile: StationProfile, lot_name: str | None = None) -> LotReport:
    """Read the report of the lot named `lot_name`, or of the latest. An unknown lot raises InputError."""
    with open_records(profile) as records:
        lot = records.read_lot(lot_name)
        gallery = {
            kind: crops for kind in CROP_KINDS if (crops := _select_gallery_crops(records.read_crops(lot.lot, kind)))
        }
        return LotReport(read_lot_statistics(records, lot, profile.path.stem, profile.STATION), gallery)


def load_report_profile(path: Path, *outputs: Path | None) -> StationProfile:
    """Load the profile at `path`, and check that none of `outputs` would overwrite it or its records."""
    profile = load_profile(path)
    check_report_outputs(path, profile, *outputs)
    return profile


def check_report_outputs(path: Path, profile: ServiceSettings, *outputs: Path | None) -> None:
    """Raise `InputError` if one of `outputs` would overwrite the profile at `path` or its records."""
    database_paths = [profile.records_directory / f"{DATABASE_FILE_NAME}{suffix}" for suffix in ("", "-wal", "-shm")]
    check_outputs_distinct(outputs, [path, *database_paths])


def list_lots(profile: StationProfile, max_count: int | None = None) -> list[LotSummary]:
    """Return the machine's lots, the latest first. A machine that has never run has none."""
    if not (profile.records_directory / DATABASE_FILE_NAME).exists():
        return []
    with open_records(profile) as records:
        return records.list_lots(max_count)


def read_feed_purity(profile: StationProfile, lot_name: str) -> PurityInterval | None:
    """Estimate only the purity of a lot's feed, which is much faster than building a long lot's report."""
    with open_records(profile) as records:
        counts = records.read_counts(lot_name)
        return estimate_purity(counts, records.read_runs(lot_name), uninspected_seed_count=0).feed


def _select_gallery_crops(crops: Iterable[StoredCrop]) -> list[StoredCrop]:
    """Select crops round-robin over their classes, so that a rare class is shown too."""
    crops_by_label: defaultdict[str, list[StoredCrop]] = defaultdict(list)
    for crop in itertools.islice(crops, _MAX_GALLERY_CANDIDATES):
        crops_by_label[crop.label].append(crop)
    # Slots fill in order, so in a short lot the first slots hold only its first seconds.
    subsamples = (group[:: max(len(group) // _GALLERY_SIZE, 1)] for group in crops_by_label.values())
    interleaved = [crop for one_per_class in itertools.zip_longest(*subsamples) for crop in one_per_class if crop]
    return sorted(interleaved[:_GALLERY_SIZE], key=lambda crop: crop.label)
