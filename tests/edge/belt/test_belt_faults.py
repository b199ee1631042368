"""The fault matrix: a complete machine on the simulator, in virtual time, with each alarm in turn."""

import dataclasses
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from belt_harness import RECIPE, make_belt_profile, open_belt_harness
from hypothesis import given, settings
from hypothesis import strategies as st

from seedline.edge.belt.conveyor import Conveyor
from seedline.edge.records.database import open_for_reading
from seedline.edge.service import resume_lot
from seedline.edge.supervision.alarms import Alarm
from seedline.edge.supervision.state_machine import AT_REST_STATES, PackMlState
from seedline.hardware.host import telemetry
from seedline.models.errors import InferenceError
from seedline.tools.config_files import override_settings


def make_profile(directory, **simulation):
    acts_as = simulation.pop("acts_as", "modbus-coils")
    return make_belt_profile(
        camera={"fps": 100, "across_px": 240, "along_px": 160},
        belt={"mm_per_px": 0.2},
        ejector={"distance_mm": 90, "acts_as": acts_as},
        simulation={"seconds": None, "seeds_per_s": 150, "diverter": True} | simulation,
        records={"folder": directory, "flight_recorder_mb": 2},
    )


def make_fault_injector(**changes):
    def inject_fault(harness):
        original = {name: getattr(harness.faults, name) for name in changes}

        def set_faults(values):
            harness.world.advance_time(harness.clock.get_time_s())
            for name, value in values.items():
                setattr(harness.faults, name, value)

        set_faults(changes)
        return lambda: set_faults(original)

    return inject_fault


def make_attribute_injector(get_owner, name, value):
    def inject_fault(harness):
        owner = get_owner(harness)
        original = getattr(owner, name)
        setattr(owner, name, value(harness, original))
        return lambda: setattr(owner, name, original)

    return inject_fault


def make_inference_injector(transform_logits):
    return make_attribute_injector(
        lambda harness: harness.machine.sorter.loaded_recipe.runtime,
        "compute_logits",
        lambda harness, compute_logits: lambda crops: transform_logits(harness, compute_logits(crops)),
    )


def raise_inference_error(harness, logits):
    raise InferenceError("The GPU is not responding.")


def make_inference_delay(seconds):
    def transform_logits(harness, logits):
        harness.clock.sleep_until(harness.clock.get_time_s() + seconds)
        return logits

    return transform_logits


def load_hopper(harness, wheat_fraction):
    """Change the feed's fraction of wheat, and return a function that restores it."""
    feeder = harness.world.feeder
    feed = feeder.config
    is_wheat = np.array([sprite.label == "wheat" for sprite in feed.sprites])
    weights = np.where(is_wheat, wheat_fraction / is_wheat.sum(), (1 - wheat_fraction) / (~is_wheat).sum())
    feeder.load_hopper(dataclasses.replace(feed, weights=weights.tolist()))
    return lambda: feeder.load_hopper(feed)


def feed_mostly_off_types(harness):
    """Exceed the recipe's `max_reject`, but by too little for a feed mismatch."""
    return load_hopper(harness, wheat_fraction=0.4)


def feed_flawless_wheat(harness):
    """Feed pure wheat, and give it perfect scores, because `good_loss` would otherwise still reject some of it."""
    wheat_index = harness.machine.sorter.loaded_recipe.classes.index("wheat")

    def raise_wheat_score(harness, logits):
        is_wheat = logits.argmax(axis=1, keepdims=True) == wheat_index
        return np.where(is_wheat & (np.arange(logits.shape[1]) == wheat_index), 30, logits)

    restore_hopper = load_hopper(harness, wheat_fraction=1)
    restore_inference = make_inference_injector(raise_wheat_score)(harness)
    return lambda: (restore_hopper(), restore_inference())


def contaminate_one_lane(harness):
    feeder = harness.world.feeder
    place_seed = feeder.place_seed
    vetch = next(pose for pose in feeder._poses if pose.label == "vetch")  # noqa: SLF001

    def place_vetch(*arguments):
        seed = place_seed(*arguments)
        return dataclasses.replace(seed, pose=vetch) if seed and 20 < seed.x_mm < 24 else seed

    feeder.place_seed = place_vetch
    return lambda: setattr(feeder, "place_seed", place_seed)


def delay_valve_commands(harness):
    host = harness.machine.devices.ejector._channel.host  # noqa: SLF001
    delayed = []
    send_command = host.send_command

    def send_delayed(*command):
        delayed.append(command)
        return len(delayed) < 8 or send_command(*delayed.pop(0))

    def clear_fault():
        host.send_command = send_command
        for command in delayed:
            send_command(*command)

    host.send_command = send_delayed
    return clear_fault


def fail_disk_writes(harness):
    writer = harness.machine.record_writer
    writer.enqueue_statement("INSERT INTO nowhere VALUES (1)", None, ())  # every write now fails, as on a full disk
    writer.run_query(lambda _: None, None)

    def clear_fault():
        with writer._disk_lock:  # noqa: SLF001
            writer._statements.pop(("INSERT INTO nowhere VALUES (1)", None))  # noqa: SLF001
        writer.run_query(lambda _: None, None)

    return clear_fault


HOLD_INJECTORS = {
    Alarm.CAMERA_LOST: make_fault_injector(camera_unplugged=True),
    Alarm.CAMERA_FROZEN: make_fault_injector(camera_frozen=True),
    Alarm.LIGHT_FAILED: make_fault_injector(light_level=0.1),
    Alarm.BELT_STOPPED: make_fault_injector(belt_speed_factor=0.4),
    Alarm.LINK_LOST: make_fault_injector(valve_link_disconnected=True),
    Alarm.IO_LOST: make_fault_injector(io_link_disconnected=True),
    Alarm.INFERENCE_FAILED: make_inference_injector(raise_inference_error),
    Alarm.OVERLOADED: make_fault_injector(frame_loss_probability=0.6),
    Alarm.AIR_LOW: make_fault_injector(air_low=True),
    Alarm.BIN_FULL: make_fault_injector(bin_full=True),
}
WARNING_INJECTORS = {
    Alarm.FRAMES_DROPPED: make_fault_injector(frame_loss_probability=0.05),
    Alarm.PULSES_LATE: delay_valve_commands,
    Alarm.LIGHT_DRIFTING: make_fault_injector(light_level=0.85),
    Alarm.WINDOW_DUSTY: make_fault_injector(window_dirt=0.12),
    Alarm.BELT_OFF_SPEED: make_fault_injector(belt_speed_factor=0.85),
    Alarm.NO_PRODUCT: make_fault_injector(feed_rate_factor=0),
    Alarm.OVERFEEDING: make_inference_injector(make_inference_delay(0.02)),
    Alarm.REJECT_RATE_HIGH: feed_mostly_off_types,
    Alarm.REJECT_RATE_ZERO: feed_flawless_wheat,
    Alarm.LANE_UNLIKE: contaminate_one_lane,
    Alarm.DISK_FULL: fail_disk_writes,
}


def read_records(directory):
    """Return the lot's counts by disposition, whether it is flagged as possibly contaminated, and its alarm codes."""
    with closing(open_for_reading(directory)) as database:
        assert database.execute("PRAGMA integrity_check").fetchone()[0] == "ok"
        dispositions = dict(map(tuple, database.execute("SELECT fate, sum(seeds) FROM counts GROUP BY fate")))
        uninspected_count = database.execute("SELECT count(*) FROM durations WHERE kind = 'blind'").fetchone()[0]
        codes = {row[0] for row in database.execute("SELECT code FROM events WHERE kind = 'alarm'")}
    return dispositions, bool(uninspected_count or dispositions.get("missed")), codes


def stop_and_assert_safe(harness):
    harness.send_request("stop")
    harness.run_for(5, until=lambda: harness.state in AT_REST_STATES)
    harness.run_for(0.3)
    world = harness.world
    assert harness.state in AT_REST_STATES
    assert not (world.is_feeding or world.speed_mm_s or world.opened_s or world.outputs.diverter)


def assert_records_consistent(harness, directory):
    """Assert that every seed is recorded, and that accepted off-types are rare model errors or are flagged."""
    dispositions, is_flagged, codes = read_records(directory)
    assert sum(dispositions.values()) == harness.machine.statistics.seed_count > 0
    accepted_off_types = sum(count for label, count in harness.world.accept_bin.items() if label != "wheat")
    assert is_flagged or accepted_off_types <= 1 + 0.02 * harness.world.reject_bin.total()
    return is_flagged, codes


@pytest.mark.parametrize("diverter", [True, False], ids=["diverter", "none"])
@pytest.mark.parametrize("alarm", HOLD_INJECTORS, ids=lambda alarm: alarm.name)
def test_fault_stops_feeder_and_machine_resumes_after_it_clears(tmp_path, alarm, diverter):
    with open_belt_harness(make_profile(tmp_path, diverter=diverter)) as harness:
        harness.send_request("start")
        harness.run_for(1.5)
        clear_fault = HOLD_INJECTORS[alarm](harness)
        elapsed_s = harness.run_for(8, until=lambda: not harness.world.is_feeding)
        if alarm in (Alarm.CAMERA_LOST, Alarm.CAMERA_FROZEN, Alarm.LINK_LOST):
            assert elapsed_s <= 0.1
        harness.run_for(0.2)
        assert not harness.world.is_feeding
        if alarm.interrupts_inspection:
            assert not harness.world.outputs.diverter if diverter else not harness.world.speed_mm_s
        clear_fault()
        harness.run_for(8, until=lambda: harness.state is PackMlState.EXECUTE)
        accepted = harness.world.accept_bin.total()
        harness.run_for(1.5)
        assert harness.state is PackMlState.EXECUTE
        assert harness.world.accept_bin.total() > accepted + 30
        stop_and_assert_safe(harness)
    is_flagged, codes = assert_records_consistent(harness, tmp_path)
    assert alarm.code in codes
    assert is_flagged == alarm.interrupts_inspection or alarm is Alarm.OVERLOADED


@pytest.mark.parametrize("alarm", WARNING_INJECTORS, ids=lambda alarm: alarm.name)
def test_warning_is_raised_and_sorting_continues(tmp_path, alarm):
    with open_belt_harness(make_profile(tmp_path)) as harness:
        harness.send_request("start")
        harness.run_for(2.5)
        assert not harness.machine.alarms
        clear_fault = WARNING_INJECTORS[alarm](harness)
        harness.run_for(25, until=lambda: alarm in harness.machine.alarms)
        assert alarm in harness.machine.alarms
        assert harness.world.is_feeding
        clear_fault()
        stop_and_assert_safe(harness)
    assert alarm.code in assert_records_consistent(harness, tmp_path)[1]


def test_high_temperature_raises_warning(tmp_path, monkeypatch):
    for zone, kind, millidegrees in ((0, "gpu-thermal", 97_000), (1, "cv0-thermal", 200_000), (2, "soc", "")):
        (directory := tmp_path / f"thermal_zone{zone}").mkdir()
        (directory / "type").write_text(kind)
        (directory / "temp").write_text(str(millidegrees))
    monkeypatch.setattr(telemetry.read_max_temperature_c, "__defaults__", (tmp_path,))
    with open_belt_harness(make_profile(tmp_path)) as harness:
        harness.send_request("start")
        harness.run_for(300, until=lambda: harness.machine.alarms)
        assert harness.machine.alarms == {Alarm.DEVICE_HOT: "It is at 97 °C."}


@pytest.mark.parametrize("acts_as", ["modbus-coils", "modbus-timed"])
def test_lot_without_faults_has_no_alarms_and_counts_match_bins(tmp_path, acts_as):
    with open_belt_harness(make_profile(tmp_path, acts_as=acts_as, encoder=True)) as harness:
        harness.send_request("start")
        assert harness.run_for(2, until=lambda: harness.world.speed_mm_s) < harness.run_for(
            2, until=lambda: harness.world.is_feeding
        )
        harness.run_for(8)
        stop_and_assert_safe(harness)
        assert not harness.world.seeds_on_belt
    dispositions, is_flagged, codes = read_records(tmp_path)
    assert (is_flagged, codes) == (False, set())
    assert dispositions["accepted"] == pytest.approx(harness.world.accept_bin.total(), rel=0.02)
    assert sum(dispositions.values()) == pytest.approx(
        harness.world.accept_bin.total() + harness.world.reject_bin.total(), abs=2
    )


@pytest.mark.parametrize("encoder", [True, False])
def test_stalled_belt_raises_alarm(tmp_path, encoder):
    with open_belt_harness(make_profile(tmp_path, encoder=encoder, seeds_per_s=300)) as harness:
        harness.send_request("start")
        harness.run_for(2)
        make_fault_injector(belt_speed_factor=0)(harness)
        assert harness.run_for(3, until=lambda: Alarm.BELT_STOPPED in harness.machine.alarms) < 0.4


def test_timed_controller_stops_feeder_when_link_is_disconnected(tmp_path):
    with open_belt_harness(make_profile(tmp_path, acts_as="modbus-timed")) as harness:
        harness.send_request("start")
        harness.run_for(1.5)
        harness.faults.valve_link_disconnected = True
        harness.machine.devices.simulation.advance_devices(harness.clock.get_time_s() + 0.1)
        assert harness.world.outputs.feeder
        assert not harness.world.is_feeding
        harness.faults.valve_link_disconnected = False


def test_slow_inference_rejects_unclassified_seeds_and_reduces_feed_rate(tmp_path):
    with open_belt_harness(make_profile(tmp_path)) as harness:
        harness.send_request("start")
        harness.run_for(1)
        clear_fault = make_inference_injector(make_inference_delay(0.03))(harness)
        harness.run_for(4)
        reduced_rate = harness.world.outputs.feed_rate
        assert harness.machine.statistics.reason_counts["unjudged"] > 0
        assert reduced_rate < 0.8
        clear_fault()
        harness.run_for(6)
        reduced_rate = harness.world.outputs.feed_rate
        assert harness.run_for(30, until=lambda: harness.world.outputs.feed_rate > reduced_rate) < 30
        stop_and_assert_safe(harness)
    assert_records_consistent(harness, tmp_path)


def test_uninspected_belt_gets_blanket_pulses_and_is_recorded(tmp_path):
    with open_belt_harness(make_profile(tmp_path, off_share=1)) as harness:
        harness.send_request("start")
        harness.run_for(1)
        for _ in range(8):
            for _ in range(6):
                harness.machine.camera_monitor._camera.read()  # noqa: SLF001
            harness.run_for(0.4)
        stop_and_assert_safe(harness)
    assert harness.world.accept_bin.total() <= 3
    assert assert_records_consistent(harness, tmp_path)[0]


def test_recurring_fault_stays_latched_across_restarts(tmp_path):
    for expected in (PackMlState.EXECUTE, PackMlState.EXECUTE, PackMlState.ABORTED):
        with open_belt_harness(make_profile(tmp_path)) as harness:
            harness.send_request("start")
            harness.run_for(1)
            clear_fault = HOLD_INJECTORS[Alarm.CAMERA_LOST](harness)
            harness.run_for(0.3)
            clear_fault()
            harness.run_for(4)
            assert harness.state is expected
            stop_and_assert_safe(harness)
    with open_belt_harness(make_profile(tmp_path)) as harness:
        assert Alarm.FAULT_RECURS in harness.machine.alarms
        assert not harness.send_request("start").done
        assert harness.send_request("reset").done
        assert harness.send_request("start").done


def test_emergency_stop_requires_operator_reset_after_restart(tmp_path):
    with open_belt_harness(make_profile(tmp_path, diverter=False)) as harness:
        harness.send_request("start")
        harness.run_for(1.5)
        release = make_fault_injector(emergency_stop=True)(harness)
        harness.run_for(0.06)
        assert harness.state is PackMlState.ABORTED
        assert "still pressed" in harness.send_request("reset").text
        release()
        harness.run_for(5)
        stop_and_assert_safe(harness)
    assert assert_records_consistent(harness, tmp_path) == (True, {Alarm.EMERGENCY_STOP.code})
    with open_belt_harness(make_profile(tmp_path)) as harness:
        resume_lot(harness.machine, harness.handler)
        assert not harness.send_request("start").done
        assert "A person" in harness.send_request("packml", "CLEAR", requester="PLC").text
        assert harness.send_request("reset").done
        assert harness.send_request("start").done


@settings(max_examples=6)
@given(
    st.lists(st.tuples(st.sampled_from(list(HOLD_INJECTORS)), st.floats(0, 1.5), st.floats(0.01, 1)), max_size=4),
    st.booleans(),
)
def test_any_fault_sequence_ends_safe_with_consistent_records(tmp_path_factory, faults, diverter):
    directory = tmp_path_factory.mktemp("records")
    with open_belt_harness(make_profile(directory, diverter=diverter)) as harness:
        harness.send_request("start")
        harness.run_for(1.2)
        for alarm, wait_s, duration_s in faults:
            harness.run_for(wait_s)
            clear_fault = HOLD_INJECTORS[alarm](harness)
            harness.run_for(duration_s)
            clear_fault()
        stop_and_assert_safe(harness)
    assert_records_consistent(harness, directory)


def test_recipe_changes_between_lots_and_new_variety_requires_clean_out(tmp_path):
    (tmp_path / "oats.yaml").write_text(f"model: {RECIPE.model}\naccept: wild-oat")
    (tmp_path / "bad.yaml").write_text(f"model: {RECIPE.model}\naccept: rye")
    with open_belt_harness(make_profile(tmp_path)) as harness:
        harness.send_request("lot", "first")
        harness.send_request("start")
        harness.run_for(1.5)
        assert "Stop the machine" in harness.send_request("recipe", tmp_path / "oats.yaml").text
        stop_and_assert_safe(harness)
        assert "no class 'rye'" in harness.send_request("recipe", tmp_path / "bad.yaml").text
        assert (harness.machine.recipe, harness.machine.lot_recorder.lot) == (RECIPE, "first")
        assert harness.send_request("recipe", tmp_path / "oats.yaml").done
        assert "not this recipe's variety" in harness.send_request("lot", "first").text
        assert "Clean the hopper" in harness.send_request("start").text
        harness.send_request("cleaned")
        assert harness.send_request("start").done
        harness.run_for(2)
        stop_and_assert_safe(harness)
    with closing(sqlite3.connect(tmp_path / "records.db")) as database:
        accepted = database.execute(
            "SELECT DISTINCT lot = 'first', label FROM counts WHERE fate = 'accepted'"
        ).fetchall()
        assert sorted(accepted) == [(0, "wild-oat"), (1, "wheat")]
        assert database.execute("SELECT count(*) FROM events WHERE kind = 'clean-out'").fetchone() == (1,)
        assert np.unique(database.execute("SELECT recipe_sha256 FROM runs").fetchall()).size == 2


def test_link_loss_stops_feeder_within_100_ms_with_slow_camera(tmp_path):
    profile = make_belt_profile(
        camera={"fps": 2},
        belt={"speed_mm_s": 40},
        ejector={"distance_mm": 80},
        simulation={"speed_mm_s": 40, "seconds": 99, "seeds_per_s": 8},
    )
    with open_belt_harness(profile) as harness:
        harness.send_request("start")
        harness.run_for(12.1)
        assert not harness.machine.alarms
        assert set(harness.world.accept_bin) == {"wheat"}
        clear_fault = HOLD_INJECTORS[Alarm.LINK_LOST](harness)
        assert harness.run_for(1, until=lambda: not harness.world.is_feeding) <= 0.1
        clear_fault()


def test_noiseless_empty_frames_do_not_raise_frozen_camera_alarm(tmp_path):
    with open_belt_harness(make_profile(tmp_path, noise=0, seeds_per_s=4)) as harness:
        harness.send_request("start")
        harness.run_for(8, until=lambda: harness.machine.alarms)
        assert not harness.machine.alarms


def test_emergency_stop_during_restart_blocks_resume_after_crash(tmp_path):
    profile = override_settings(make_profile(tmp_path), "supervisor", resume_after_crash=True)
    with open_belt_harness(profile) as harness:
        harness.send_request("start")
        harness.run_for(1.5)
    with open_belt_harness(profile) as harness:
        for pressed in (True, False):
            harness.faults.emergency_stop = pressed
            harness.clock.sleep_until(harness.clock.get_time_s() + 0.1)
        resume_lot(harness.machine, harness.handler)
        assert (harness.state, harness.machine.outputs.belt) == (PackMlState.ABORTED, False)


@pytest.mark.parametrize(
    ("coils", "action", "is_flagged"),
    [({"diverter"}, "stop", False), ({"feeder"}, "abort", True), (set(), "stop", True)],
)
def test_machine_with_few_outputs_keeps_bin_clean_or_flags_contamination(tmp_path, coils, action, is_flagged):
    with open_belt_harness(make_profile(tmp_path, diverter="diverter" in coils)) as harness:
        machine = harness.machine
        wiring = machine.devices.io.wiring
        for name in {"feeder", "belt", "diverter"} - coils:
            wiring.coils.pop(name, None)
        machine.conveyor = Conveyor.from_line_io(machine.devices.io, machine.profile.supervisor)
        machine.install_sorter(machine.recipe, machine.sorter)
        set_outputs = harness.world.set_outputs
        always_on = dict.fromkeys({"feeder", "belt"} - coils, True) | {"feed_rate": 1}
        harness.world.set_outputs = lambda outputs, time_s: set_outputs(outputs._replace(**always_on), time_s)
        for _ in range(2):
            harness.send_request("reset")
            harness.send_request("start")
            harness.run_for(1.5)
            harness.send_request(action)
            harness.run_for(1)
    assert assert_records_consistent(harness, tmp_path)[0] == is_flagged
