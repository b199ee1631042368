"""Direct insertion of records, for lots that would take too long to sort.

As a script, it writes a 24-hour lot to the records directory that is its argument.
"""

import contextlib
import io
import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from seedline.edge.records.database import open_for_writing
from seedline.edge.records.persistent_state import PersistentState
from seedline.hardware.sim.belt import synthetic_seeds

START_TIME_S = 1_800_000_000


class RecordsBuilder:
    """Inserts rows into the records database in `directory`."""

    def __init__(self, directory):
        self.directory = directory

    def insert_rows(self, table, *rows):
        with contextlib.closing(open_for_writing(self.directory)) as database, database:
            database.executemany(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)

    def add_lot(self, name, started=START_TIME_S, seconds=100, variety="wheat", thousand_seed_g=None, **run_options):
        self.insert_rows("lots", (name, started, None, json.dumps([variety]), thousand_seed_g))
        self.insert_rows("durations", (name, "feeding", "", seconds))
        self.add_run(name, started, seconds, **run_options)

    def add_run(self, lot, started, seconds, *, ended=True, mm_per_px=0.05):
        files = "machine.yaml", "a" * 64, "recipe.yaml", "b" * 64, "wheat.model", "c" * 64
        times = started, started + seconds, started + seconds if ended else None
        self.insert_rows("runs", (lot, *times, "onnx", *files, 0.02, 0.98, 400, 400, mm_per_px))

    def set_open_lot(self, lot):
        self.insert_rows("memo", (1, PersistentState(lot=lot).to_json()))

    def add_crops(self, lot, kind, labels, species="wheat", *, grey=False):
        rng = np.random.default_rng(list(f"{kind}{species}".encode()))
        self.insert_rows(
            "crops", *((lot, kind, slot, label, _render_png(species, rng, grey)) for slot, label in enumerate(labels))
        )

    def add_full_day_lot(self, lot):
        """Add a lot of 24 hours at 2,000 seeds a second on 64 valves, with 10,000 alarms."""
        rng = np.random.default_rng(0)
        self.add_lot(lot, seconds=86400, thousand_seed_g=42)
        rows = [(time, 1) for time in range(600)] + [(time, 10) for time in range(600, 86400, 10)]
        timeline = [
            (lot, START_TIME_S + time, int(rng.poisson(1840 * step_s)), int(rng.poisson(160 * step_s)), 0, 0)
            for time, step_s in rows
        ]
        self.insert_rows("timeline", *timeline)
        accepted, ejected = (sum(row[column] for row in timeline) for column in (2, 3))
        self.insert_rows(
            "counts", (lot, "wheat", "good", "accepted", accepted), (lot, "vetch", "off-type", "ejected", ejected)
        )
        self.insert_rows(
            "lanes",
            *(
                (lot, valve, rejected, count // 64)
                for valve in range(64)
                for rejected, count in enumerate((accepted, ejected))
            ),
        )
        self.insert_rows(
            "sizes", *((lot, measure, step, 10**6) for measure in ("length", "width") for step in range(20, 90))
        )
        alarms = [(START_TIME_S + 8.6 * index, 13 + index % 10) for index in range(10_000)]
        self.insert_rows("events", *((time, lot, "alarm", code, "") for time, code in alarms))
        self.insert_rows("events", *((time + 3, lot, "cleared", code, "") for time, code in alarms))
        self.insert_rows(
            "events", *((START_TIME_S + 86 * index, lot, "change", None, "PLC: hold") for index in range(1000))
        )
        for kind in ("accepted", "rejected", "unsure"):
            self.add_crops(lot, kind, ["wheat"] * 200)


def _render_png(species, rng, grey):
    pixels = (
        synthetic_seeds.render_seed(species, rng).pixels[..., [1, 1, 1, 3] if grey else [2, 1, 0, 3]].astype(np.uint8)
    )
    Image.frombytes("RGBa", pixels.shape[1::-1], pixels.tobytes()).convert("RGBA").save(png := io.BytesIO(), "png")
    return png.getvalue()


if __name__ == "__main__":
    RecordsBuilder(Path(sys.argv[1])).add_full_day_lot("day")
