"""The state that the pipeline keeps between frames."""

from dataclasses import dataclass, field

from seedline.edge.belt.pipeline.frame_segmenter import SegmentationState
from seedline.edge.belt.pipeline.tracker import SeedTracker
from seedline.hardware.ejectors.pulse_schedule import PulseSchedule
from seedline.models.adaptation.lot_adapter import AdaptationState


@dataclass(slots=True)
class PipelineState:
    """All of the pipeline's mutable state. The same state and frames give the same verdicts and pulses."""

    tracker: SeedTracker
    pulse_schedule: PulseSchedule
    segmentation: SegmentationState = field(default_factory=SegmentationState)
    adaptation: AdaptationState = field(default_factory=AdaptationState)
    last_frame: tuple[int, float] | None = None  # its number and exposure time
