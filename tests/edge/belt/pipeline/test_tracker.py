import numpy as np
import pytest
from pydantic import TypeAdapter

from seedline.edge.belt.flight_schema.tracker import TrackerRecord, decode_tracker, encode_tracker
from seedline.edge.belt.pipeline.tracker import SeedTracker, Track


def make_detection(x_mm, along_mm, time_s):
    return Track(x_mm, along_mm, time_s, 16.0, -1.0, 1.0, -4.0, 4.0, 8.0, 2.5, is_touching=False)


def test_similar_seeds_in_one_lane_keep_separate_tracks():
    tracker = SeedTracker(100.0, 1030.0)
    assert tracker.update_tracks([make_detection(10, 20, 0), make_detection(10, 35, 0)], 0) == [0, 1]
    assert tracker.update_tracks(
        [make_detection(10, 45, 0.01), make_detection(10, 8, 0.01), make_detection(10, 30, 0.01)], 0.01
    ) == [1]
    assert [track.along_mm for track in tracker.tracks] == [30, 45, 8]
    assert round(tracker.speed_mm_s) == 1000


def test_backward_matches_keep_speed_positive():
    tracker = SeedTracker(100.0, 5.0)
    for frame in range(40):
        time_s = frame / 100
        seeds = [make_detection(x_mm, 50 - 0.5 * frame, time_s) for x_mm in (10, 20, 30)] if frame % 8 else []
        tracker.update_tracks(seeds, time_s)
        assert tracker.speed_mm_s > 0


def count_tracks(tracker, velocity_spread, frame_count=150):
    """Return the numbers of tracks and of seeds, for three seeds per frame that enter at about 2000 mm/s."""
    rng = np.random.default_rng(0)
    seed_count = 3 * (frame_count - 6)
    entry_s = (np.arange(seed_count) // 3 + rng.random(seed_count)) / 100
    entry_x_mm = 30.0 * (np.arange(seed_count) % 15)
    lateral_mm_s, slip_mm_s = rng.normal(0, 2000 * velocity_spread, (2, seed_count))
    track_count = 0
    for time_s in np.arange(frame_count) / 100:
        x_mm = entry_x_mm + lateral_mm_s * (time_s - entry_s)
        along_mm = (2000 + slip_mm_s) * (time_s - entry_s)
        in_view = np.flatnonzero((along_mm > 4) & (along_mm < 76))
        detections = [make_detection(x_mm[index], along_mm[index], time_s) for index in in_view]
        track_count += len(tracker.update_tracks(detections, time_s))
    return track_count, seed_count


@pytest.mark.parametrize("velocity_spread", [0.005, 0.02, 0.05])
def test_gates_follow_velocity_spread_so_that_each_seed_has_one_track(velocity_spread):
    tracker = SeedTracker(80.0, 2000.0)
    track_count, seed_count = count_tracks(tracker, velocity_spread)
    assert seed_count <= track_count <= seed_count * (1.015 if velocity_spread > 0.02 else 1)
    assert np.sqrt(tracker.velocity_variance) == pytest.approx([velocity_spread] * 2, rel=0.3)


@pytest.mark.parametrize("slip", [-0.25, 0.25])
def test_seed_much_faster_or_slower_than_others_keeps_its_track(slip):
    tracker = SeedTracker(100.0, 2000.0, speed_sample_count=30)
    for frame in range(4):
        time_s = frame / 100
        detections = [make_detection(x_mm, 15 + 20 * frame, time_s) for x_mm in (10, 20, 30)]
        detections.append(make_detection(40, 15 + 20 * (1 + slip) * frame, time_s))
        tracker.update_tracks(detections, time_s)
    assert [len(track.history) for track in tracker.tracks] == [4, 4, 4, 4]
    assert tracker.speed_mm_s == pytest.approx(2000)


def test_entering_seed_is_not_matched_to_track_that_has_no_detection():
    tracker = SeedTracker(100.0, 2000.0, speed_sample_count=30)
    tracker.update_tracks([make_detection(x_mm, 5, 0) for x_mm in (10, 20, 30, 40)], 0)
    detections = [make_detection(x_mm, 25, 0.01) for x_mm in (10, 20, 30)] + [make_detection(40, 20, 0.01)]
    assert tracker.update_tracks(detections, 0.01) == [3]


def test_history_of_slow_seed_is_bounded_and_keeps_both_ends():
    tracker = SeedTracker(300.0, 100.0)
    for frame in range(200):
        tracker.update_tracks([make_detection(10, 5 + frame, frame / 100)], frame / 100)
    (track,) = tracker.tracks
    assert len(track.history) <= 16
    assert (track.history[0][2], track.history[-1][2]) == (5, 204)


def test_flight_record_restores_tracks_and_learned_motion_exactly():
    tracker = SeedTracker(80.0, 2000.0)
    count_tracks(tracker, 0.02, frame_count=20)
    for frame in range(3):
        tracker.update_tracks([make_detection(10 + frame / 3, 10 + 20 * frame, 1 + frame / 100)], 1 + frame / 100)
    histories = [track.history for track in tracker.tracks]
    tracker.motion_model.predict_arrivals(histories, 2000, 0, 150)
    adapter = TypeAdapter(TrackerRecord)
    restored = decode_tracker(adapter.validate_json(adapter.dump_json(encode_tracker(tracker))))
    assert restored.tracks == tracker.tracks != []
    assert restored.velocity_variance == tracker.velocity_variance
    expected = tracker.motion_model.predict_arrivals(histories, 2000, 0, 150)
    assert restored.motion_model.predict_arrivals(histories, 2000, 0, 150) == expected
    assert restored.arrival_uncertainty_ms == tracker.arrival_uncertainty_ms > 0
    assert restored.lateral_uncertainty_mm == tracker.lateral_uncertainty_mm > 0
