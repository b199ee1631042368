"""The `valves` step: dead, stuck and swapped valves, from the technician's observation of the nozzles."""

import numpy as np

from seedline.calibration.machine_control import CalibrationMachine
from seedline.calibration.plots import CalibrationPlot
from seedline.calibration.technician import PromptTopic, StepOutput, TechnicianPrompt, ToleranceCheck

# Indices of the answers to whether a group of nozzles fired in order.
IN_ORDER = 0
NOT_IN_ORDER = 1
_REPEAT_GROUP = 2
_GROUP_SIZE = 6
_NO_NOZZLE = -1
_OBSERVATION_DELAY_S = 1.0  # for the technician to look from the screen to the nozzles


def run_step(machine: CalibrationMachine) -> StepOutput:
    """Fire every valve, and set `ejector.wired_to` and `ejector.out_of_service` from the observed nozzles."""
    valves = machine.profile.ejector
    machine.ensure_belt_stopped()
    # Valve 0 is at the image's left or top, and the camera looks down on the belt.
    side = "right" if machine.profile.belt.direction in ("down", "left") else "left"
    machine.technician.request_action(
        TechnicianPrompt(
            PromptTopic.WATCH_NOZZLES,
            "Turn the air on, wear eye protection, and hold a strip of paper in front of the nozzles. They are "
            f"numbered 0 to {valves.valves - 1}, starting on your {side} as you face the way that the belt runs.",
        )
    )
    stuck = _shut_off_stuck_valves(machine)
    outputs = [valves.wired_to.get(lane, lane) for lane in range(valves.valves)]
    output_by_lane: dict[int, int] = {}
    for first_lane in range(0, valves.valves, _GROUP_SIZE):
        lanes = range(first_lane, min(first_lane + _GROUP_SIZE, valves.valves))
        if _verify_firing_order(machine, lanes, [outputs[lane] for lane in lanes]):
            output_by_lane |= {lane: outputs[lane] for lane in lanes}
            continue
        for lane in lanes:
            machine.wait_and_poll(_OBSERVATION_DELAY_S)
            machine.fire_test_pulses([outputs[lane]] * 2)
            if (
                nozzle := _ask_nozzle(machine, PromptTopic.WHICH_NOZZLE, "Which nozzle fired twice just now?")
            ) != _NO_NOZZLE:
                output_by_lane[nozzle] = outputs[lane]
    stuck |= _shut_off_stuck_valves(machine)  # some valves stick only after they have opened

    unobserved = [lane for lane in range(valves.valves) if lane not in output_by_lane]
    dead = sorted(set(unobserved) - stuck)
    swapped = sorted(lane for lane, output in output_by_lane.items() if lane != output)
    unassigned_outputs = sorted(set(outputs) - set(output_by_lane.values()) - set(unobserved))
    wiring = output_by_lane | {
        lane: unassigned_outputs.pop(0) if lane in output_by_lane.values() else lane for lane in unobserved
    }
    wired_to = {lane: output for lane, output in sorted(wiring.items()) if lane != output}
    out_of_service = sorted({*dead, *stuck})
    if len(out_of_service) < valves.valves:
        machine.editor.set_values("ejector", wired_to=wired_to, out_of_service=out_of_service)
    consequence = "Until then its lane is out of service, and rejects in it are counted as missed."
    checks = [
        ToleranceCheck(
            "Dead valves", _format_lanes(dead), "none", not dead, f"Check the coil, its wire and its air. {consequence}"
        ),
        ToleranceCheck(
            "Stuck valves", _format_lanes(sorted(stuck)), "none", not stuck, f"Clean or replace it. {consequence}"
        ),
        ToleranceCheck("Swapped valves", _format_lanes(swapped), "any: the profile corrects them", passed=True),
    ]
    axis_limits = np.array([-0.5, valves.valves - 0.5])
    plot = CalibrationPlot("Output of each nozzle (red: out of service)", "Nozzle", "Output", axis_limits, axis_limits)
    working = [lane for lane in wiring if lane not in out_of_service]
    plot.add_points(working, [wiring[lane] for lane in working]).add_points(
        out_of_service, [wiring[lane] for lane in out_of_service], highlight=True
    )
    return checks, [plot.render_figure()]


def _verify_firing_order(machine: CalibrationMachine, lanes: range, outputs: list[int]) -> bool:
    answer = _REPEAT_GROUP
    lane_range = f"{lanes[0]} to {lanes[-1]}"
    while answer == _REPEAT_GROUP:
        machine.technician.show_message(f"Watch nozzles {lane_range}.")
        machine.wait_and_poll(_OBSERVATION_DELAY_S)
        machine.fire_test_pulses(outputs)
        prompt = TechnicianPrompt(
            PromptTopic.NOZZLES_IN_ORDER, f"Did nozzles {lane_range} each fire, in that order?", lanes=lanes
        )
        answer = machine.technician.choose_option(prompt, ("Yes", "No", "Show me again"))
    return answer == IN_ORDER


def _shut_off_stuck_valves(machine: CalibrationMachine) -> set[int]:
    stuck = set[int]()
    question = "Every valve is off. Which nozzle still blows?"
    while (nozzle := _ask_nozzle(machine, PromptTopic.STUCK_NOZZLE, question)) != _NO_NOZZLE:
        stuck.add(nozzle)
        text = f"Shut off the air to nozzle {nozzle}, or it will eject everything in its lane."
        machine.technician.request_action(
            TechnicianPrompt(PromptTopic.SHUT_OFF_NOZZLE, text, lanes=range(nozzle, nozzle + 1))
        )
    return stuck


def _ask_nozzle(machine: CalibrationMachine, topic: PromptTopic, question: str) -> int:
    prompt = TechnicianPrompt(topic, f"{question} ({_NO_NOZZLE} for none)")
    return round(machine.technician.ask_number(prompt, _NO_NOZZLE, machine.profile.ejector.valves - 1, is_integer=True))


def _format_lanes(lanes: list[int]) -> str:
    return ", ".join(map(str, lanes)) or "none"
