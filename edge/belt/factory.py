"""Assembling a belt machine from a profile and a recipe."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from seedline.edge.belt.camera_monitor import CameraMonitor
from seedline.edge.belt.devices import open_belt_devices
from seedline.edge.belt.feasibility import check_line_io
from seedline.edge.belt.machine import BeltMachine
from seedline.edge.belt.offline import open_offline_line
from seedline.edge.belt.scene_builder import PREVIEW_FRAME_COUNT
from seedline.edge.belt.sorter_builder import (
    build_sorter,
)
from seedline.edge.devices.process_lock import DeviceInUseError, acquire_process_lock
from seedline.edge.records.writer import open_record_writer
from seedline.edge.settings.belt import BeltProfile
from seedline.edge.settings.cameras import FileCameraSettings
from seedline.edge.settings.recipe import Recipe
from seedline.hardware.clock import Clock, VirtualClock
from seedline.hardware.errors import DeviceError
from seedline.models.errors import WarningCallback


@contextmanager
def open_belt_machine(
    profile: BeltProfile, recipe: Recipe, clock: Clock, warn: WarningCallback
) -> Iterator[BeltMachine]:
    """Open a belt machine at rest, with every output off."""
    is_recording = isinstance(profile.camera, FileCameraSettings)
    with ExitStack() as stack:
        stack.enter_context(acquire_process_lock(profile.lock_name))
        try:
            devices = stack.enter_context(open_belt_devices(profile, recipe, clock))
        except DeviceError as error:
            if is_recording and not isinstance(error, DeviceInUseError):
                # Report errors in the files first, so that they can be checked on a computer without the devices.
                with open_offline_line(profile, recipe, VirtualClock(), warn):
                    pass
            raise
        check_line_io(profile)
        camera = stack.enter_context(closing(devices.open_camera()))
        preview = camera.capture_preview(PREVIEW_FRAME_COUNT)
        sorter = build_sorter(profile, recipe, preview, devices.live_link, warn)
        reopen_camera = None if is_recording else devices.open_camera
        camera_monitor = stack.enter_context(
            closing(CameraMonitor(camera, reopen_camera, clock, sorter.scene, preview))
        )
        record_writer = stack.enter_context(open_record_writer(profile, warn))
        yield stack.enter_context(closing(BeltMachine(profile, recipe, devices, camera_monitor, sorter, record_writer)))
