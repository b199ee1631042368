"""The purity estimate and its interval."""

from dataclasses import replace

import numpy as np
import pytest
from belt_harness import RECIPE, make_belt_profile, open_belt_harness
from hypothesis import given
from hypothesis import strategies as st

from seedline.edge.records.reader import RunRecord, SeedCount
from seedline.edge.reports.formatting import format_purity_interval
from seedline.edge.reports.purity import PurityInterval, estimate_purity
from seedline.edge.supervision.state_machine import AT_REST_STATES
from seedline.tools.reports.lot_report import build_lot_report

RUN = RunRecord(0, 100, 100, *[""] * 7, 0.02, 0.95, 400, 300, None, "in order")


def make_counts(accepted, ejected, missed=0):
    return [
        SeedCount("wheat", "good", "accepted", accepted),
        SeedCount("vetch", "off-type", "ejected", ejected),
        SeedCount("vetch", "off-type", "missed", missed),
    ]


def contains_purity(interval, true_purity):
    return interval.low <= true_purity <= interval.high


def test_estimate_is_near_rogan_gladen_correction():
    precise_run = replace(RUN, good_evidence=1e5, off_type_evidence=1e5)
    purity = estimate_purity(make_counts(8_870_000, 1_130_000), [precise_run], 0)  # 10% off-types
    assert purity.feed.estimate == pytest.approx(0.9, abs=5e-3)
    assert purity.output.estimate == pytest.approx(0.882 / 0.887, abs=2e-3)


@pytest.mark.parametrize(("seed_count", "off_type_fraction"), [(300, 0.1), (10**7, 0.1), (10**5, 0.005), (10**5, 0.6)])
def test_intervals_contain_true_purity_with_noisy_held_out_rates(rng, seed_count, off_type_fraction):
    covered = []
    for _ in range(40):
        run = replace(RUN, good_loss=rng.binomial(400, 0.02) / 400, off_type_removal=rng.binomial(300, 0.95) / 300)
        off_type_count = rng.binomial(seed_count, off_type_fraction)
        accepted_good = rng.binomial(seed_count - off_type_count, 0.98)
        escaped = rng.binomial(off_type_count, 0.05)
        purity = estimate_purity(make_counts(accepted_good + escaped, seed_count - accepted_good - escaped), [run], 0)
        covered.append(
            (
                contains_purity(purity.feed, 1 - off_type_count / seed_count),
                contains_purity(purity.output, accepted_good / (accepted_good + escaped)),
            )
        )
    assert np.mean(covered, axis=0).min() >= 0.87


def test_intervals_contain_true_purity_when_error_rates_double():
    precise_run = replace(RUN, good_evidence=1e5, off_type_evidence=1e5)
    purity = estimate_purity(make_counts(8_740_000, 1_260_000), [precise_run], 0)  # 10% off-types; 4% lost, 90% removed
    assert contains_purity(purity.feed, 0.9)
    assert contains_purity(purity.output, 0.864 / 0.874)


def test_unclassified_seeds_are_ignored_and_diverted_seeds_count_as_good():
    unclassified = [SeedCount("", "unjudged", "ejected", 500), SeedCount("wheat", "edge", "ejected", 500)]
    some_diverted = [*make_counts(8000, 1000), SeedCount("wheat", "diverted", "ejected", 1000), *unclassified]
    assert estimate_purity(some_diverted, [RUN], 0).feed == estimate_purity(make_counts(9000, 1000), [RUN], 0).feed


def test_missed_rejects_and_uninspected_seeds_lower_output_purity():
    clean = estimate_purity(make_counts(9000, 1000), [RUN], 0).output
    assert estimate_purity(make_counts(9000, 500, 500), [RUN], 0).output.estimate < clean.estimate - 0.04
    assert estimate_purity(make_counts(9000, 1000), [RUN], 5000).output.estimate < clean.estimate - 0.02


def test_no_estimate_without_held_out_off_types():
    purity = estimate_purity(make_counts(900, 100), [replace(RUN, off_type_removal=None)], 0)
    assert (purity.feed, purity.output) == (None, None)
    assert "every class" in purity.unavailable_reason


@given(*[st.sampled_from([0, 1, 50, 10**9])] * 4, st.sampled_from([0, 0.3]), st.sampled_from([0.5, 1]))
def test_intervals_are_ordered_and_below_100_percent_for_any_counts(
    accepted, ejected, missed, uninspected_count, loss, removal
):
    run = replace(RUN, good_loss=loss, off_type_removal=removal)
    purity = estimate_purity(make_counts(accepted, ejected, missed), [run], uninspected_count)
    for interval in filter(None, (purity.feed, purity.output)):
        assert 0 <= interval.low <= interval.estimate <= interval.high <= 1
        assert interval.estimate < 1
        assert not any("100" in text for text in format_purity_interval(interval))


def test_formatted_bounds_are_rounded_outward():
    assert format_purity_interval(PurityInterval(0.924, 0.9119, 0.9301)) == ("92.4%", "91.1%", "93.1%")
    assert format_purity_interval(PurityInterval(0.999999, 0.99949, 1)) == (">99.99%", "99.94%", ">99.99%")


@pytest.mark.parametrize(
    ("simulation", "faults"),
    [
        ({"off_share": 0}, {}),
        ({"off_share": 0.3}, {}),
        ({"off_share": 0.1, "touching": 0.2}, {}),
        ({"off_share": 0.2}, {"air_low": True}),
        ({"off_share": 0.2}, {"camera_unplugged": True}),
    ],
)
def test_intervals_contain_purity_of_simulated_bins(simulation, faults):
    with open_belt_harness(make_belt_profile(simulation={"seconds": None} | simulation)) as harness:
        harness.send_request("start")
        harness.run_for(3)
        for name, value in faults.items():
            setattr(harness.faults, name, value)
            harness.run_for(1)
            setattr(harness.faults, name, False)
        harness.run_for(3)
        harness.send_request("complete")
        harness.run_for(5, lambda: harness.state in AT_REST_STATES)
        harness.world.bin_arrived_seeds(np.inf)
        harness.machine.record_writer.run_query(lambda _: None, None)
        purity = build_lot_report(harness.machine.profile).statistics.purity
    accept_bin = harness.world.accept_bin
    feed = harness.world.accept_bin + harness.world.reject_bin
    (good,) = RECIPE.accept
    assert contains_purity(purity.feed, feed[good] / feed.total())
    assert contains_purity(purity.output, accept_bin[good] / accept_bin.total())
