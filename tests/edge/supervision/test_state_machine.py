"""The supervisor's state machine."""

from hypothesis import given, settings
from hypothesis import strategies as st

from seedline.edge.supervision import state_machine
from seedline.edge.supervision.alarms import Alarm, AlarmReaction
from seedline.edge.supervision.state_machine import (
    AT_REST_STATES,
    PackMlCommand,
    PackMlState,
    SupervisorConfig,
    SupervisorState,
)

ALARMS = [Alarm.EMERGENCY_STOP, Alarm.CAMERA_LOST, Alarm.AIR_LOW, Alarm.BIN_FULL, Alarm.NO_PRODUCT]
COMMON_COMMANDS = [PackMlCommand.RESET, PackMlCommand.START] * 4 + [None] * 8
EVENT_SEQUENCES = st.lists(
    st.tuples(
        st.sampled_from([*COMMON_COMMANDS, *PackMlCommand]),
        st.just(set()) | st.just(set()) | st.sets(st.sampled_from(ALARMS), max_size=2),
        st.sampled_from([0.1, 0.6, 2.5]),
    ),
    min_size=20,
    max_size=80,
)


def run_events(event_sequence, config):
    """Yield the time, the executed command, the alarms, the supervisor's state and the outputs after each event."""
    current = SupervisorState()
    now_s = 0.0
    for command, alarms, elapsed_s in event_sequence:
        now_s += elapsed_s
        executed = command if command and not state_machine.get_rejection_reason(current, command, alarms) else None
        if executed:
            current = state_machine.apply_command(current, executed, now_s)
        while (next_state := state_machine.advance_state(current, alarms, now_s, config)).state != current.state:
            current = next_state
        current = next_state
        yield now_s, executed, alarms, current, state_machine.compute_outputs(current, alarms, config)


def make_config(diverter=True):
    return SupervisorConfig(
        spin_up_s=1, drain_s=2, has_diverter=diverter, max_fault_count=3, fault_window_s=600, fault_timeout_s=60
    )


def test_states_and_commands_have_packml_numbers():
    assert (
        PackMlState.STOPPED,
        PackMlState.IDLE,
        PackMlState.EXECUTE,
        PackMlState.ABORTED,
        PackMlState.HELD,
        PackMlState.COMPLETED,
    ) == (
        2,
        4,
        6,
        9,
        11,
        17,
    )
    assert (PackMlCommand.RESET, PackMlCommand.START, PackMlCommand.STOP, PackMlCommand.ABORT, PackMlCommand.CLEAR) == (
        1,
        2,
        3,
        8,
        9,
    )


def test_alarm_codes_are_distinct_and_fit_plc_bit_mask():
    assert sorted(alarm.code for alarm in Alarm) == list(range(1, len(Alarm) + 1))
    assert len(Alarm) < 128  # the status registers have one bit for each code from 0 to 127


@settings(max_examples=300)
@given(EVENT_SEQUENCES, st.booleans())
def test_outputs_are_safe_for_any_event_sequence(event_sequence, diverter):
    belt_on_s = None
    last_feed_s = None
    is_emergency_stopped = False
    is_drain_interrupted = False
    for now_s, executed, alarms, current, outputs in run_events(event_sequence, make_config(diverter)):
        belt_on_s = (belt_on_s or now_s) if outputs.belt else None
        is_emergency_stopped = Alarm.EMERGENCY_STOP in alarms or (
            is_emergency_stopped and executed is not PackMlCommand.CLEAR
        )
        is_inspection_interrupted = any(alarm.interrupts_inspection for alarm in alarms)
        is_drain_interrupted = not outputs.feeder and (
            is_drain_interrupted or is_inspection_interrupted or executed is PackMlCommand.ABORT
        )
        if outputs.feeder:
            assert now_s >= belt_on_s + 1 - 1e-9
            assert all(alarm.reaction is AlarmReaction.WARN for alarm in alarms)
            last_feed_s = now_s
        if last_feed_s and not is_drain_interrupted and now_s < last_feed_s + 2:
            assert outputs.belt
        if is_inspection_interrupted:
            assert not outputs.diverter
            assert diverter or not outputs.belt
        if is_emergency_stopped:
            assert current.state is PackMlState.ABORTED
        if current.state in AT_REST_STATES:
            assert not (outputs.belt or outputs.feeder or outputs.diverter)


def collect_states(*event_sequence):
    idle_event = (None, set(), 2.5)
    events = [(PackMlCommand.RESET, set(), 0), (PackMlCommand.START, set(), 0), idle_event]
    for event in event_sequence:
        events += [event if isinstance(event, tuple) else (None, {event}, 0.1), *[idle_event] * 4]
    return [current.state for *_, current, _ in run_events(events, make_config())][2::5]


def test_transient_fault_recovers_until_it_recurs():
    assert collect_states(*[Alarm.CAMERA_LOST] * 3) == [PackMlState.EXECUTE] * 3 + [PackMlState.ABORTED]


def test_external_conditions_never_abort():
    assert set(collect_states(*[Alarm.BIN_FULL, Alarm.AIR_LOW] * 4)) == {PackMlState.EXECUTE}


def test_commanded_hold_lasts_until_unhold():
    commands = (PackMlCommand.HOLD, set(), 1), Alarm.CAMERA_LOST, (PackMlCommand.UNHOLD, set(), 1)
    assert collect_states(*commands) == [PackMlState.EXECUTE, PackMlState.HELD, PackMlState.HELD, PackMlState.EXECUTE]
