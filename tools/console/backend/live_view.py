"""The sorter's side of the live view. A publisher is idle unless a console has recently subscribed."""

import math
from collections import deque

import cv2
import numpy as np

from seedline.edge.belt.machine import BeltMachine
from seedline.edge.gateway.process import GatewayProcess
from seedline.edge.tray.machine import TrayMachine
from seedline.edge.tray.pocket_register import PocketState
from seedline.edge.tray.sensors.base import MeasurementFailure
from seedline.hardware.cameras.base import Frame
from seedline.models.arrays import ImageArray
from seedline.models.decision import VerdictReason
from seedline.tools.console.messages import BeltSnapshot, TraySnapshot, VerdictBox
from seedline.tools.output.frame_overlay import VerdictLocator

SUBSCRIPTION_DURATION_S = 3.0
_SNAPSHOT_INTERVAL_S = 0.3
_MAX_PENDING_FRAMES = 8  # frames that wait for their verdicts
_MAX_SIDE_PX = 640
_STALE_TIMEOUT_S = 2.0

_TRAY_WIDTH_PX = 900
_TRAY_ASPECT_RATIO = 2.2
_BACKGROUND_COLOR = (30, 33, 27)
_POCKET_COLOR = (58, 62, 54)
_SEED_COLOR = (130, 165, 185)
_TEXT_COLOR = (200, 206, 197)
_SENSOR_COLOR = (88, 66, 44)
_LASER_COLOR = (150, 105, 50)


class BeltLiveViewPublisher:
    """Publishes belt frames, each delayed until its seeds have their verdicts."""

    def __init__(self, machine: BeltMachine, gateway: GatewayProcess) -> None:
        self._machine = machine
        self._gateway = gateway
        self._clock = machine.devices.clock
        self._locator: VerdictLocator | None = None
        self._pending_frames: deque[Frame] = deque()
        self._renewed_s = 0.0
        self._next_snapshot_s = 0.0
        self._interval_s = 0.0

    def renew_subscription(self) -> None:
        """Publish snapshots for the next `SUBSCRIPTION_DURATION_S`."""
        self._renewed_s = self._clock.get_time_s()
        if not self._locator:
            locator = VerdictLocator(self._machine.sorter.scene)
            self._locator = locator
            self._machine.step_callback = lambda _, step_result: locator.add_verdicts(step_result)
            self._interval_s = max(_SNAPSHOT_INTERVAL_S, locator.delay_s / _MAX_PENDING_FRAMES)
            # Earlier frames show seeds whose verdicts the locator has not received.
            self._next_snapshot_s = self._renewed_s + locator.delay_s

    def close(self) -> None:
        """End the subscription, and discard the pending frames."""
        self._locator = None
        self._machine.step_callback = lambda *_: None
        self._pending_frames.clear()

    def publish_if_due(self) -> None:
        """Queue the latest frame if one is due, and publish the oldest one if its verdicts are complete."""
        if not self._locator:
            return
        if self._clock.get_time_s() > self._renewed_s + SUBSCRIPTION_DURATION_S:
            self.close()
        elif frame := self._machine.last_frame:
            if frame.exposed_s >= self._next_snapshot_s:
                self._pending_frames.append(frame)
                self._next_snapshot_s = frame.exposed_s + self._interval_s
            if self._pending_frames and self._pending_frames[0].exposed_s < frame.exposed_s - self._locator.delay_s:
                self._publish_snapshot(self._pending_frames.popleft(), self._locator)

    def _publish_snapshot(self, frame: Frame, locator: VerdictLocator) -> None:
        scene = self._machine.sorter.scene
        pixels = frame.pixels
        if (scale := _MAX_SIDE_PX / max(pixels.shape)) < 1:
            size = [max(round(scale * side_px), 1) for side_px in pixels.shape[1::-1]]
            pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)
        stale_s = self._clock.get_time_s() + self._interval_s + 1 / scene.fps + _STALE_TIMEOUT_S
        self._gateway.publish_message(
            BeltSnapshot.TOPIC, BeltSnapshot(pixels, scene.geometry, locator.locate_verdicts(frame), stale_s)
        )


class TrayLiveViewPublisher:
    """Publishes renderings of the carrier, with the state of each pocket between the feeder and the gate."""

    def __init__(self, machine: TrayMachine, gateway: GatewayProcess) -> None:
        self._machine = machine
        self._gateway = gateway
        self._subscribed_until_s = -math.inf
        self._next_snapshot_s = -math.inf

    def renew_subscription(self) -> None:
        """Publish snapshots for the next `SUBSCRIPTION_DURATION_S`."""
        self._subscribed_until_s = self._machine.clock.get_time_s() + SUBSCRIPTION_DURATION_S

    def close(self) -> None:
        """End the subscription."""
        self._subscribed_until_s = -math.inf

    def publish_if_due(self) -> None:
        """Publish a snapshot if there is a subscription and the snapshot interval has elapsed."""
        if self._next_snapshot_s <= (now_s := self._machine.clock.get_time_s()) < self._subscribed_until_s:
            self._next_snapshot_s = now_s + _SNAPSHOT_INTERVAL_S
            self._gateway.publish_message(
                TraySnapshot.TOPIC,
                TraySnapshot(*render_carrier(self._machine), self._next_snapshot_s + _STALE_TIMEOUT_S),
            )


def render_carrier(machine: TrayMachine) -> tuple[ImageArray, list[VerdictBox]]:
    """Render the pockets as a grid in reading order, from the feeder to the gate. Return the image and the boxes."""
    cell_count = len(machine.carrier.register) + 2
    column_count = math.ceil(math.sqrt(_TRAY_ASPECT_RATIO * cell_count))
    side_px = _TRAY_WIDTH_PX // column_count
    cell_height_px = side_px * 5 // 4  # the strip above a pocket is for the label
    image = np.full(
        (cell_height_px * math.ceil(cell_count / column_count), side_px * column_count, 3), _BACKGROUND_COLOR, np.uint8
    )
    boxes = []

    def get_cell(position: int) -> tuple[ImageArray, int, int]:
        left = position % column_count * side_px
        top = position // column_count * cell_height_px
        return image[top : top + cell_height_px, left : left + side_px], left, top

    def draw_label(position: int, text: str, height_fraction: float) -> None:
        origin = side_px // 12, round(height_fraction * cell_height_px)
        cv2.putText(
            get_cell(position)[0], text, origin, cv2.FONT_HERSHEY_SIMPLEX, side_px / 230, _TEXT_COLOR, 1, cv2.LINE_AA
        )

    draw_label(0, "Feeder >", 0.62)
    draw_label(cell_count - 1, "> Gate", 0.62)
    for controller in machine.sensor_controllers.values():
        for position in range(controller.settings.at, controller.settings.at + controller.settings.pocket_count):
            get_cell(position)[0][:] = _LASER_COLOR if controller is machine.active_controller else _SENSOR_COLOR
        draw_label(controller.settings.at, controller.name.capitalize(), 0.16)
    margin_px = side_px // 12
    for position, pocket in enumerate(machine.carrier.register, 1):
        pixels, left, top = get_cell(position)
        _draw_pocket(
            pixels[cell_height_px - side_px + margin_px : cell_height_px - margin_px, margin_px : side_px - margin_px],
            pocket,
        )
        box = [
            left + margin_px,
            top + cell_height_px - side_px + margin_px,
            left + side_px - margin_px,
            top + cell_height_px - margin_px,
        ]
        if failure := pocket.failure:
            if failure.reason is not MeasurementFailure.EMPTY:
                boxes.append(
                    VerdictBox(box, failure.label if failure.reason is VerdictReason.OFF_TYPE else failure.reason.value)
                )
        elif pocket.is_acceptable(machine.sensor_controllers):
            boxes.append(VerdictBox(box, None))
    return image, boxes


def _draw_pocket(square: ImageArray, pocket: PocketState) -> None:
    side_px = len(square)
    square[:] = _POCKET_COLOR
    if pocket.readings:
        square[:] = cv2.resize(pocket.readings[0].thumbnail, (side_px, side_px), interpolation=cv2.INTER_AREA)
        return
    for seed_number in range(1, pocket.seed_count + 1):
        center_px = seed_number * side_px // (pocket.seed_count + 1)
        cv2.circle(square, (center_px, center_px), side_px // 5, _SEED_COLOR, cv2.FILLED, cv2.LINE_AA)
