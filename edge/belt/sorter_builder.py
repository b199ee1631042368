"""Building a `Sorter` from a profile, a recipe and the camera's first frames."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from seedline.edge.belt import feasibility
from seedline.edge.belt.pipeline.sorter import LoadedRecipe, Sorter, TimingBudget
from seedline.edge.belt.scene_builder import build_scene
from seedline.edge.settings.belt import BeltInspectionProfile
from seedline.edge.settings.cameras import FileCameraSettings
from seedline.edge.settings.recipe import Recipe
from seedline.hardware.ejectors.ejector import LinkTiming
from seedline.hardware.host.scheduling import LOOP_PRIORITY, use_real_time_priority
from seedline.models.adaptation.class_reference import ClassReference
from seedline.models.adaptation.lot_adapter import LotAdapter
from seedline.models.adaptation.lot_threshold import ThresholdFollower
from seedline.models.arrays import ImageArray
from seedline.models.crop_format import CropFormat
from seedline.models.decision import AcceptanceThresholds, compute_thresholds
from seedline.models.errors import WarningCallback
from seedline.models.model_file import CropCard, Model, read_model
from seedline.models.runtimes.factory import open_runtime
from seedline.models.runtimes.onnx_runtime import OnnxRuntime, SplitBatchRuntime


class LiveLink(NamedTuple):
    """The link to the valves of a line that runs in real time."""

    timing: LinkTiming
    is_real: bool  # a simulated link moves no seed, and its timing only reflects this computer's load


def build_sorter(
    profile: BeltInspectionProfile,
    recipe: Recipe,
    preview: Sequence[ImageArray],
    link: LiveLink | None,
    warn: WarningCallback,
) -> Sorter:
    """Build a sorter, and check that the machine's geometry can work. The caller must close its runtime.

    If `link` is given, this computer must also be fast enough for the belt.
    """
    model = read_belt_model(recipe)
    if link and link.is_real:
        recipe.reject_simulated_model(model.card, recipe)
    accepted_indices = recipe.find_accepted_indices(model.card.classes, recipe.model.name)
    scene = build_scene(profile, preview, model, accepted_indices, warn)
    feasibility.check_geometry(profile, scene)
    if link and link.is_real:
        feasibility.check_link_jitter(profile.require_ejector(), scene, link.timing)
    loaded_recipe = load_belt_recipe(profile, recipe, model, scene.geometry.shape, warn)
    with ExitStack() as cleanup_on_error:
        cleanup_on_error.enter_context(closing(loaded_recipe.runtime))
        link_timing = link.timing if link else LinkTiming()
        frame_time_s = 0.0
        if link:
            scratch_sorter = Sorter(scene, loaded_recipe, profile.ejector, TimingBudget(link_timing))
            frame_time_s = measure_frame_time_at_priority_s(scratch_sorter, preview)
            lead_time_s = profile.camera.delivery_delay_s + scratch_sorter.lead_time_s
            feasibility.check_time_budget(profile.require_ejector(), scene, frame_time_s, lead_time_s)
        sorter = Sorter(scene, loaded_recipe, profile.ejector, build_timing_budget(profile, frame_time_s, link_timing))
        sorter.estimate_initial_speed(preview)
        if isinstance(profile.camera, FileCameraSettings):  # a live camera's preview shows no seed of the next lot
            sorter.estimate_initial_correction(preview)
        cleanup_on_error.pop_all()
    return sorter


def measure_frame_time_at_priority_s(scratch_sorter: Sorter, preview: Sequence[ImageArray]) -> float:
    """Measure the processing time of a crowded frame at the loop's real-time priority.

    At normal priority, a computer that is still starting other programs would be refused as too slow.
    """
    with use_real_time_priority(LOOP_PRIORITY):
        return feasibility.measure_frame_time_s(scratch_sorter, preview)


def build_timing_budget(profile: BeltInspectionProfile, frame_time_s: float, link: LinkTiming) -> TimingBudget:
    """Return the timing budget for `frame_time_s`, with its reserve extended by the camera's delivery delay."""
    budget = feasibility.compute_timing_budget(frame_time_s, link)
    return replace(budget, reserve_s=budget.reserve_s + profile.camera.delivery_delay_s)


def read_belt_model(recipe: Recipe) -> Model[CropCard]:
    """Read the model file of `recipe`, which must name exactly one model."""
    if recipe.additional_criteria:
        raise recipe.make_error("also", "a belt has one model. Only a tray station combines several; remove this key.")
    return read_model(recipe.model, CropCard)


def compute_recipe_criteria(
    recipe: Recipe, model: Model[CropCard], crop_format: CropFormat, good_loss: float
) -> tuple[AcceptanceThresholds, LotAdapter]:
    """Compute the thresholds for `good_loss`, and their adapter, for the color mode of `crop_format`.

    A model is less confident without color, so a monochrome camera has held-out scores of its own.
    """
    accepted_indices = recipe.find_accepted_indices(model.card.classes, recipe.model.name)
    held_out = model.held_out[model.held_out["grey"] != crop_format.is_color]
    thresholds = compute_thresholds(held_out, accepted_indices, good_loss)
    adapter = LotAdapter(
        reference=ClassReference.from_model(model, is_color=crop_format.is_color),
        follower=ThresholdFollower.from_held_out(held_out, thresholds, good_loss),
        accepted_indices=np.array(accepted_indices),
        min_expected_fraction=(1 - recipe.max_reject) / 2,
    )
    return thresholds, adapter


def load_belt_recipe(
    profile: BeltInspectionProfile,
    recipe: Recipe,
    model: Model[CropCard],
    image_shape: Sequence[int],
    warn: WarningCallback,
) -> LoadedRecipe:
    """Open the runtime of `model`, and compute the thresholds for a camera with frames of `image_shape`."""
    crop_format = replace(model.card.crop, is_color=model.card.crop.is_color and image_shape[2] == 3)
    thresholds, adapter = compute_recipe_criteria(recipe, model, crop_format, recipe.good_loss)
    runtime = open_runtime(model, profile.inference.runtime, profile.inference.precision, warn)
    if isinstance(runtime, OnnxRuntime):
        runtime = SplitBatchRuntime(runtime)
    return LoadedRecipe(model.card.classes, crop_format, runtime, thresholds, model.digest, adapter)
