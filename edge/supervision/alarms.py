"""The definitions of all alarms. docs/unattended.md lists them, and a test keeps that table in sync."""

from enum import Enum


class AlarmReaction(Enum):
    """What the supervisor does while an alarm is active."""

    WARN = "warn"  # sorting continues
    SUSPEND = "suspend"  # an external condition; the machine waits without a time limit
    PAUSE = "pause"  # the machine is held until a person resumes it
    HOLD = "hold"  # an internal fault; the machine recovers unless it recurs or persists
    ABORT = "abort"  # the machine stays stopped until a person resets it


class Alarm(Enum):
    """An alarm, with its code, reaction, cause and remedy.

    The member names are stored in the records and exported as metric labels, so they must not change.
    """

    EMERGENCY_STOP = (
        1,
        AlarmReaction.ABORT,
        "The emergency stop was pressed.",
        "Make the machine safe, release the button, and reset.",
    )
    FAULT_RECURS = (
        2,
        AlarmReaction.ABORT,
        "A fault recurred or persisted.",
        "Fix the preceding fault, and reset.",
    )
    CAMERA_LOST = (
        3,
        AlarmReaction.HOLD,
        "The camera sends no frames.",
        "Check its cable and power. It is reconnected when it returns.",
    )
    CAMERA_FROZEN = (
        4,
        AlarmReaction.HOLD,
        "The camera repeats one frame.",
        "If reconnecting does not help, switch the camera off and on.",
    )
    LIGHT_FAILED = (
        5,
        AlarmReaction.HOLD,
        "The belt is far darker or brighter than it should be.",
        "Check the lamps and the cover.",
    )
    BELT_STOPPED = (
        6,
        AlarmReaction.HOLD,
        "The belt stands still, or is far from its speed.",
        "Check its drive, and belt.speed_mm_s and belt.direction.",
    )
    LINK_LOST = (
        7,
        AlarmReaction.HOLD,
        "The valves do not answer.",
        "Check the cable and the power of the valve module.",
    )
    IO_LOST = (
        8,
        AlarmReaction.HOLD,
        "The line I/O does not answer.",
        "Check the cable and the power of the I/O module.",
    )
    INFERENCE_FAILED = (
        9,
        AlarmReaction.HOLD,
        "The model returned no valid result.",
        "Run `seedline doctor`, and restart the sorter.",
    )
    OVERLOADED = (
        10,
        AlarmReaction.HOLD,
        "Frames or pulses have been lost for several consecutive seconds.",
        "Stop other programs, check the camera's cable, or feed more slowly.",
    )
    AIR_LOW = (11, AlarmReaction.SUSPEND, "The air pressure is low.", "Check the compressor, the filter and the hoses.")
    BIN_FULL = (12, AlarmReaction.SUSPEND, "A bin is full.", "Change the bin. Sorting then resumes automatically.")
    FRAMES_DROPPED = (
        13,
        AlarmReaction.WARN,
        "Frames were dropped.",
        "Check the camera's cable, and stop other programs.",
    )
    PULSES_LATE = (
        14,
        AlarmReaction.WARN,
        "Pulses came too late to fire.",
        "Stop other programs, or move the valve bar downstream.",
    )
    LIGHT_DRIFTING = (
        15,
        AlarmReaction.WARN,
        "The light has changed since the background was measured.",
        "Check the lamps, and capture the empty belt's image again.",
    )
    WINDOW_DUSTY = (16, AlarmReaction.WARN, "Something lies on the camera's window.", "Clean the window.")
    BELT_OFF_SPEED = (
        17,
        AlarmReaction.WARN,
        "The belt is more than a tenth off its speed.",
        "Check its tension, or correct belt.speed_mm_s.",
    )
    NO_PRODUCT = (
        18,
        AlarmReaction.WARN,
        "The feeder is on, but no seed comes.",
        "Fill the hopper or clear the feeder, and check that the belt or carrier moves.",
    )
    OVERFEEDING = (
        19,
        AlarmReaction.WARN,
        "More seed comes than can be sorted.",
        "Turn the feeder down. One that the sorter can set is being slowed.",
    )
    REJECT_RATE_HIGH = (
        20,
        AlarmReaction.WARN,
        "More is rejected than the recipe expects.",
        "Check that the recipe suits the lot, and that the window is clean.",
    )
    REJECT_RATE_ZERO = (
        21,
        AlarmReaction.WARN,
        "Suddenly nothing is rejected.",
        "Drop in a few off-types, and check that they are ejected.",
    )
    LANE_UNLIKE = (
        22,
        AlarmReaction.WARN,
        "One lane rejects much more, or much less, than the others.",
        "Clean the window and the belt over that lane.",
    )
    DEVICE_HOT = (
        23,
        AlarmReaction.WARN,
        "The computer is hot, and may slow down.",
        "Clean its fan, and cool the cabinet.",
    )
    DISK_FULL = (
        24,
        AlarmReaction.WARN,
        "The disk is full or failing. Counts are buffered in memory until it is writable.",
        "Free some space or replace the disk before stopping the sorter.",
    )
    CLEAN_OUT_DUE = (25, AlarmReaction.WARN, "The variety has changed, and the last one may still be in the machine.",
                     "Clean the hopper, the belt or carrier and the bins, and confirm it.")  # fmt: skip
    INTERLOCK_OPEN = (26, AlarmReaction.PAUSE, "The laser's interlock is open.", "Close the cover, and then resume.")
    CARRIER_FAULT = (
        27,
        AlarmReaction.HOLD,
        "The carrier did not move by exactly one pocket.",
        "Clear any jam, and check its drive and its step counter.",
    )
    GATE_STUCK = (28, AlarmReaction.HOLD, "The gate does not go where it is sent.", "Free it, and check its switch.")
    SENSOR_LOST = (
        29,
        AlarmReaction.HOLD,
        "A sensor does not answer.",
        "Check its cables and power. It is reconnected when it returns.",
    )
    MEASUREMENT_SPOILT = (
        30,
        AlarmReaction.WARN,
        "A measurement could not be trusted.",
        "It is repeated. If it stays invalid, its seeds are rejected.",
    )
    MEASUREMENTS_FAILING = (
        31,
        AlarmReaction.HOLD,
        "Three groups in a row could not be measured.",
        "Check the laser and the sensor, and that the bench is still.",
    )
    FEED_MISMATCH = (
        32,
        AlarmReaction.PAUSE,
        "The feed does not match the recipe.",
        "Check the lot and the recipe, and the camera's exposure, focus and scale.",
    )

    def __init__(self, code: int, reaction: AlarmReaction, cause: str, remedy: str) -> None:
        self.code = code
        self.reaction = reaction
        self.cause = cause
        self.remedy = remedy

    @property
    def interrupts_inspection(self) -> bool:
        """Whether an off-type seed could pass the valves while this alarm is active."""
        return self.reaction in (AlarmReaction.HOLD, AlarmReaction.ABORT) or self is Alarm.AIR_LOW

    def format_message(self, detail: str = "") -> str:
        """Join the cause, `detail` and the remedy into one message."""
        return " ".join(filter(None, (self.cause, detail, self.remedy)))

    @property
    def title(self) -> str:
        """The name as shown to people and stored in the records, such as "Camera lost"."""
        return self.name.replace("_", " ").capitalize().replace("Io ", "I/O ")


ActiveAlarms = dict[Alarm, str]
"""The active alarms, each with the details of this occurrence."""
