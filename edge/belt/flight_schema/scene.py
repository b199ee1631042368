"""The scene and the segmentation state in `flight.json`."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from seedline.edge.belt.flight_schema.arrays import decode_array, encode_array
from seedline.edge.belt.pipeline.frame_segmenter import SegmentationState
from seedline.edge.belt.pipeline.geometry import CameraGeometry
from seedline.edge.belt.pipeline.mark_memory import MarkMemory
from seedline.edge.belt.pipeline.scene import BeltScene
from seedline.edge.settings.belt import Direction
from seedline.models.segmentation.background import UNITY_GAIN, BackgroundModel


@dataclass(frozen=True, slots=True)
class _GeometryRecord:
    shape: tuple[int, ...]
    direction: Direction
    mm_per_px: float
    distortion: float = 0.0
    skew_deg: float = 0.0
    offset_mm: float = 0.0
    region_px: tuple[int, int] | None = None


class _BackgroundRecord(NamedTuple):
    bands: str  # see `encode_array`
    shift: int
    shade: float
    noise: float
    balance: tuple[int, int, int] = (256, 256, 256)
    black: int = 0
    flat_field: str | None = None  # if absent, the gains in `bands` are used


@dataclass(frozen=True, slots=True)
class SceneRecord:
    """The stored form of `BeltScene`."""

    view: _GeometryRecord
    backdrop: _BackgroundRecord
    fps: float
    line_scan: bool
    speed_mm_s: float
    distance_mm: float
    seed_mm: float
    seed_mm2: float | None
    dust_mm2: float
    are_seeds_repeated: bool = False


def encode_scene(scene: BeltScene) -> SceneRecord:
    """Return the stored form of `scene`."""
    geometry = scene.geometry
    background = scene.background
    return SceneRecord(
        view=_GeometryRecord(
            shape=geometry.shape,
            direction=geometry.direction,
            mm_per_px=geometry.mm_per_px,
            distortion=geometry.distortion,
            skew_deg=geometry.skew_deg,
            offset_mm=geometry.offset_mm,
            region_px=geometry.region_px,
        ),
        backdrop=_BackgroundRecord(
            bands=encode_array(background.bands),
            shift=background.band_shift,
            shade=background.shadow_tolerance,
            noise=background.noise_threshold,
            balance=background.white_balance,
            black=background.black_level,
            flat_field=encode_array(background.flat_field),
        ),
        fps=scene.fps,
        line_scan=scene.line_scan,
        speed_mm_s=scene.speed_mm_s,
        distance_mm=scene.distance_mm,
        seed_mm=scene.seed_length_mm,
        seed_mm2=scene.seed_area_mm2,
        dust_mm2=scene.dust_area_mm2,
        are_seeds_repeated=scene.are_seeds_repeated,
    )


def decode_scene(record: SceneRecord) -> BeltScene:
    """Return the scene that `record` stores."""
    geometry = record.view
    background = record.backdrop
    bands = decode_array(background.bands)
    flat_field = decode_array(background.flat_field) if background.flat_field else bands[:, 3] / UNITY_GAIN
    return BeltScene(
        geometry=CameraGeometry(
            shape=geometry.shape,
            direction=geometry.direction,
            mm_per_px=geometry.mm_per_px,
            distortion=geometry.distortion,
            skew_deg=geometry.skew_deg,
            offset_mm=geometry.offset_mm,
            region_px=geometry.region_px,
        ),
        background=BackgroundModel(
            bands=bands,
            flat_field=np.ascontiguousarray(flat_field, np.float32),
            band_shift=background.shift,
            shadow_tolerance=background.shade,
            noise_threshold=background.noise,
            white_balance=background.balance,
            black_level=background.black,
        ),
        fps=record.fps,
        line_scan=record.line_scan,
        speed_mm_s=record.speed_mm_s,
        distance_mm=record.distance_mm,
        seed_length_mm=record.seed_mm,
        seed_area_mm2=record.seed_mm2,
        dust_area_mm2=record.dust_mm2,
        are_seeds_repeated=record.are_seeds_repeated,
    )


@dataclass(frozen=True, slots=True)
class _MarkMemoryRecord:
    travel_mm: float
    observations: str  # see `encode_array`
    loop_votes_mm: list[float]


@dataclass(frozen=True, kw_only=True)
class SegmentationStateRecord:
    """The stored form of `SegmentationState`. Its keys are part of the `memory` object."""

    light: float = 1.0
    recent_mm2: list[float] = field(default_factory=list)
    carried: str | None = None
    marks: _MarkMemoryRecord | None = None


def encode_segmentation_state(state: SegmentationState) -> SegmentationStateRecord:
    """Return the stored form of `state`."""
    memory = state.mark_memory
    return SegmentationStateRecord(
        light=state.light_level,
        recent_mm2=state.recent_areas_mm2,
        carried=None if state.overlap_lines is None else encode_array(state.overlap_lines),
        marks=_MarkMemoryRecord(memory.travel_mm, encode_array(memory.observations), memory.loop_votes_mm),
    )


def decode_segmentation_state(record: SegmentationStateRecord) -> SegmentationState:
    """Return the state that `record` stores."""
    marks = record.marks
    memory = (
        MarkMemory(marks.travel_mm, decode_array(marks.observations), marks.loop_votes_mm) if marks else MarkMemory()
    )
    return SegmentationState(
        light_level=record.light,
        recent_areas_mm2=record.recent_mm2,
        overlap_lines=None if record.carried is None else decode_array(record.carried),
        mark_memory=memory,
    )
