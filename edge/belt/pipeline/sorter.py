"""The pipeline's step: a frame goes in, and verdicts and pulses come out. It uses no device and no machine clock."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from seedline.edge.belt.pipeline.pulse_planner import PulsePlanner
from seedline.edge.belt.pipeline.scene import BeltScene
from seedline.edge.belt.pipeline.seed_extractor import SeedExtractor
from seedline.edge.belt.pipeline.state import PipelineState
from seedline.edge.belt.pipeline.verdicts import SeedBatch, Verdict, decide_verdicts
from seedline.edge.settings.devices import ValveSettings
from seedline.hardware.cameras.base import Frame
from seedline.hardware.ejectors.ejector import LinkTiming, Pulse
from seedline.hardware.ejectors.pulse_schedule import PulseSchedule
from seedline.hardware.host.latency import StageTimer
from seedline.models.adaptation.appearance import measure_appearance
from seedline.models.adaptation.correction import PhotometricCorrection
from seedline.models.adaptation.crop_correction import correct_crops
from seedline.models.adaptation.lot_adapter import AdaptationState, LotAdapter
from seedline.models.arrays import Array, ImageArray
from seedline.models.crop_format import CropFormat
from seedline.models.decision import AcceptanceThresholds, VerdictReason, check_logits_finite, compute_accept_log_odds
from seedline.models.errors import InferenceError
from seedline.models.runtimes.base import Runtime

_MAX_BLANKET_PULSE_S = 0.1  # a longer gap between frames is handled by the supervisor


@dataclass(frozen=True, slots=True)
class LoadedRecipe:
    """A recipe with its runtime open and its thresholds computed for one camera."""

    classes: tuple[str, ...]
    crop_format: CropFormat
    runtime: Runtime
    thresholds: AcceptanceThresholds
    model_digest: str
    adapter: LotAdapter

    @property
    def variety(self) -> str:
        """The names of the accepted classes, as a JSON list."""
        flags = zip(self.classes, self.thresholds.accepted_mask, strict=False)
        return json.dumps([name for name, is_accepted in flags if is_accepted])


@dataclass(frozen=True, slots=True)
class TimingBudget:
    """The measured timing of the link and this computer, which sets pulse widths and when seeds are emitted."""

    link: LinkTiming = LinkTiming()
    reserve_s: float = 0.025  # tracking of a seed ends early enough to leave this time for inference and a stall


class StepResult(NamedTuple):
    """The verdicts and pulses that one frame produced."""

    verdicts: list[Verdict]
    pulses: list[Pulse]
    uninspected_s: float = 0.0  # the duration of belt that no frame showed, because frames were dropped
    inference_error: str | None = None
    feed_mismatch: str | None = None  # see `Sorter.feed_mismatch`


class Sorter:
    """Turns frames into verdicts and pulses.

    `process_frame` calls `extract_seeds`, `classify_batch` and `decide_batch`. When they are called separately,
    `extract_seeds` may run ahead of the other two in another thread. Without `valves`, no pulses are planned.
    """

    def __init__(
        self,
        scene: BeltScene,
        loaded_recipe: LoadedRecipe,
        valves: ValveSettings | None,
        timing_budget: TimingBudget,
        state: PipelineState | None = None,
    ) -> None:
        self.scene = scene
        self.loaded_recipe = loaded_recipe
        self.valves = valves
        self.timing_budget = timing_budget
        self.stage_timer = StageTimer()
        min_gap_s = valves.min_gap_ms / 1e3 if valves else 0.0
        self.state = state or PipelineState(scene.create_tracker(), PulseSchedule(min_gap_s))
        self._planner = PulsePlanner(valves, timing_budget.link.jitter_s, self.state.pulse_schedule) if valves else None
        self.lead_time_s = self._planner.lead_time_s + timing_budget.link.lead_time_s if self._planner else 0.0
        emit_lead_time_s = self.lead_time_s + timing_budget.reserve_s if valves else scene.lead_time_without_valves_s
        self._extractor = SeedExtractor(
            scene, loaded_recipe.crop_format, emit_lead_time_s, self.state, self.stage_timer
        )

    @property
    def belt_speed_mm_s(self) -> float:
        """The belt speed measured from the seeds, or the nominal speed until there is a measurement."""
        return self.state.tracker.speed_mm_s

    @property
    def has_measured_speed(self) -> bool:
        """Whether any seed has contributed to `belt_speed_mm_s` since tracking was last reset."""
        return self.state.tracker.speed_sample_count > 0

    @property
    def has_speed_converged(self) -> bool:
        """Whether enough seeds have contributed to `belt_speed_mm_s` for it to be stable."""
        return self.state.tracker.has_converged

    @property
    def is_tracking_lost(self) -> bool:
        """Whether seeds are persistently not found where the belt should have carried them."""
        return self.state.tracker.is_lost

    @property
    def has_seeds_in_view(self) -> bool:
        """Whether the last frame showed any complete object."""
        return self.state.tracker.detection_count > 0

    @property
    def has_stationary_objects(self) -> bool:
        """Whether any object in view does not move, such as dirt on the camera window."""
        return self.state.tracker.stationary_count > 0

    @property
    def has_processed_frame(self) -> bool:
        """Whether a frame has been processed since tracking was last reset."""
        return self.state.last_frame is not None

    @property
    def correction(self) -> PhotometricCorrection:
        """The photometric correction that is applied to the crops."""
        return self.state.adaptation.correction

    @property
    def has_adaptation_settled(self) -> bool:
        """Whether `correction` has been confirmed on enough seeds of this lot."""
        return self.state.adaptation.is_settled

    @property
    def feed_mismatch(self) -> str | None:
        """Why the recent seeds cannot be a lot of the accepted classes. While this is set, every seed is rejected."""
        return self.state.adaptation.feed_mismatch

    @property
    def threshold(self) -> float:
        """The score that a seed needs at present, in log odds."""
        lot_threshold = self.state.adaptation.threshold
        return self.loaded_recipe.thresholds.min_score if lot_threshold is None else lot_threshold

    def estimate_removal_drop(self) -> float:
        """Return the fraction of off-types that pass because `threshold` is lower for this lot than for the model."""
        return self.loaded_recipe.adapter.follower.estimate_removal_drop(self.threshold)

    def restart_adaptation(self, correction: PhotometricCorrection) -> None:
        """Forget the seeds so far, and adapt to the next ones from `correction`."""
        self.state.adaptation = AdaptationState(correction)

    def switch_good_loss(self, loaded_recipe: LoadedRecipe) -> None:
        """Activate `loaded_recipe`, which differs from the present one only in its thresholds."""
        self.loaded_recipe = loaded_recipe
        adaptation = self.state.adaptation
        adaptation.threshold = loaded_recipe.adapter.follower.compute_threshold(adaptation.scores)

    def estimate_initial_correction(self, preview: Sequence[ImageArray]) -> None:
        """Fit the correction to any seeds in `preview`, so that it applies from the first frame."""
        scratch_sorter = Sorter(self.scene, self.loaded_recipe, None, self.timing_budget)
        for frame_number, image in enumerate(preview):
            scratch_sorter.process_frame(Frame(frame_number, frame_number / self.scene.fps, image))
        scratch_sorter.process_frame(None)
        self.restart_adaptation(scratch_sorter.correction)

    def estimate_initial_speed(self, preview: Sequence[ImageArray]) -> None:
        """Measure the belt speed from any seeds in `preview`, so that it is known from the first frame."""
        scratch_sorter = Sorter(self.scene, self.loaded_recipe, self.valves, self.timing_budget)
        for frame_number, image in enumerate(preview):
            scratch_sorter.extract_seeds(Frame(frame_number, frame_number / self.scene.fps, image))
        self.state.tracker.speed_mm_s = scratch_sorter.state.tracker.speed_mm_s
        self.state.tracker.speed_sample_count = scratch_sorter.state.tracker.speed_sample_count

    def reset_tracking(self) -> None:
        """Discard all tracks and the measured speed, after the belt or the frames were interrupted."""
        self.state.tracker = self.scene.create_tracker()
        self.state.last_frame = None

    def process_frame(self, frame: Frame | None, *, skip_inference: bool = False) -> StepResult:
        """Run the whole pipeline on `frame`, or on the seeds still in view if `frame` is None.

        With `skip_inference`, or if inference fails, the seeds are rejected as unclassified.
        """
        batch = self.extract_seeds(frame)
        try:
            return self.decide_batch(batch, None if skip_inference else self.classify_batch(batch))
        except InferenceError as error:
            return self.decide_batch(batch, None)._replace(inference_error=str(error))

    def extract_seeds(self, frame: Frame | None) -> SeedBatch:
        """Return the seeds that are ready for classification after `frame`, or all remaining ones if it is None."""
        return self._extractor.extract_seeds(frame) if frame else self._extractor.flush_seeds()

    def classify_batch(self, batch: SeedBatch) -> Array | None:
        """Return the logits of the corrected crops, or None if there are none. Raise InferenceError on failure."""
        if not batch.crops:
            return None
        with self.stage_timer("classify"):
            crops = correct_crops(np.array(batch.crops), self.correction, self._compute_positions(batch))
            logits = self.loaded_recipe.runtime.compute_logits(crops)
        check_logits_finite(logits)
        return logits

    def decide_batch(self, batch: SeedBatch, logits: Array | None) -> StepResult:
        """Decide the verdicts of `batch`, and plan pulses for its rejects and for any belt that no frame showed."""
        pulses: list[Pulse] = []
        uninspected_s = 0.0
        with self.stage_timer("aim"):
            thresholds = replace(self.loaded_recipe.thresholds, min_score=self.threshold)
            verdicts = decide_verdicts(batch, logits, self.loaded_recipe.classes, thresholds)
            if logits is not None:
                self._adapt_to_batch(batch, logits, verdicts)
            accepted_seeds = [verdict.seed for verdict in verdicts if verdict.is_accepted]
            for verdict in verdicts:
                if self._planner and not verdict.is_accepted:
                    verdict.pulses = self._planner.plan_seed_pulses(verdict.seed, accepted_seeds)
                    pulses += verdict.pulses
            if batch.uninspected_interval_s:
                start_s, end_s = batch.uninspected_interval_s
                uninspected_s = end_s - start_s
                if self._planner:
                    pulses += self._planner.plan_blanket_pulses(max(start_s, end_s - _MAX_BLANKET_PULSE_S), end_s)
        return StepResult(verdicts, pulses, uninspected_s, feed_mismatch=self.feed_mismatch)

    def _adapt_to_batch(self, batch: SeedBatch, logits: Array, verdicts: list[Verdict]) -> None:
        """Learn from the batch, and turn its accepted seeds into rejects if the feed is a mismatch."""
        adapter = self.loaded_recipe.adapter
        thresholds = self.loaded_recipe.thresholds
        adaptation = self.state.adaptation
        is_single = np.array([seed.reject_reason is None for seed in batch.seeds])
        areas_mm2 = np.array([seed.area_mm2 for seed in batch.seeds])
        has_valid_size = thresholds.is_within_size_limits(areas_mm2)
        is_vetoed = ~(is_single & has_valid_size) | np.isneginf(thresholds.compute_scores(logits))
        adapter.record_scores(adaptation, compute_accept_log_odds(logits, thresholds.accepted_mask), is_vetoed)
        adapter.record_seeds(
            adaptation,
            measure_appearance(np.array(batch.crops))[is_single],
            self._compute_positions(batch)[is_single],
            logits[is_single],
            np.array([verdict.is_accepted for verdict in verdicts])[is_single],
            areas_mm2[is_single] < thresholds.area_limits_mm2[0],
        )
        adapter.refit_if_due(adaptation)
        if adaptation.feed_mismatch:
            for verdict in verdicts:
                if verdict.is_accepted:
                    verdict.reason = VerdictReason.FEED_MISMATCH

    def _compute_positions(self, batch: SeedBatch) -> Array:
        """Return each seed's position across the image, from -1 to 1."""
        geometry = self.scene.geometry
        x_mm = np.array([seed.x_mm for seed in batch.seeds]) + geometry.offset_mm
        return np.asarray((2 * x_mm / geometry.width_mm - 1).clip(-1, 1))
