"""The actions that a machine accepts, and the groups in which its interfaces offer them.

`seedline --help` imports this module, so it must import nothing but the standard library.
"""

from enum import Enum


class MachineAction(str, Enum):
    """An operation that a client can request. The values appear on the wire and in the records, and must not change."""

    STATUS = "status"
    START = "start"
    STOP = "stop"
    HOLD = "hold"
    UNHOLD = "unhold"
    COMPLETE = "complete"
    ABORT = "abort"
    RESET = "reset"  # PackML's Clear
    OPEN_LOT = "lot"
    LOAD_RECIPE = "recipe"
    CONFIRM_CLEAN_OUT = "cleaned"
    SAVE_FLIGHT_RECORDING = "record"

    # Sent by the PLC server.
    PACKML_COMMAND = "packml"
    LOAD_LISTED_RECIPE = "recipe-number"

    # Sent by the console.
    SET_GOOD_LOSS = "sensitivity"
    RENEW_LIVE_VIEW = "watch"
    CALIBRATE = "calibrate"
    CHECK_DRIFT = "check"
    ROLL_BACK = "rollback"
    TEST_VALVES = "valve-test"
    ANSWER_QUESTION = "answer"
    CANCEL_TASK = "cancel"
    KEEP_TASK_ALIVE = "attend"


COMMAND_LINE_ACTIONS = (
    MachineAction.STATUS,
    MachineAction.START,
    MachineAction.STOP,
    MachineAction.HOLD,
    MachineAction.UNHOLD,
    MachineAction.COMPLETE,
    MachineAction.ABORT,
    MachineAction.RESET,
    MachineAction.OPEN_LOT,
    MachineAction.LOAD_RECIPE,
    MachineAction.CONFIRM_CLEAN_OUT,
    MachineAction.SAVE_FLIGHT_RECORDING,
)
"""The actions that `seedline control` offers."""

TASK_TITLES = {
    MachineAction.CALIBRATE: "Calibration",
    MachineAction.CHECK_DRIFT: "Drift check",
    MachineAction.ROLL_BACK: "Roll back",
    MachineAction.TEST_VALVES: "Valve test",
}
"""The service tasks, which need the devices and therefore run while the machine is closed."""

CONSOLE_ACTIONS = frozenset(
    {
        *(set(COMMAND_LINE_ACTIONS) - {MachineAction.STATUS, MachineAction.HOLD, MachineAction.ABORT}),
        *TASK_TITLES,
        MachineAction.SET_GOOD_LOSS,
        MachineAction.ANSWER_QUESTION,
        MachineAction.CANCEL_TASK,
    }
)
"""The actions that a browser may post."""
