"""Estimation of a lot's purity by count, from its reject fraction and the model's held-out error rates.

Let a fraction p of the feed be off-type. A model that rejects a fraction `loss` of the good seed and a fraction
`removal` of the off-types then rejects q = p * removal + (1 - p) * loss of the feed. Solving for p is the Rogan-Gladen
correction. That goes below zero on a clean lot, so p is instead sampled from its posterior distribution, in which
loss < q < removal always holds. docs/records.md has a worked example.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from seedline.edge.records.interval_counts import DIVERTED
from seedline.edge.records.reader import RunRecord, SeedCount
from seedline.edge.tray.sensors.base import MeasurementFailure
from seedline.models.arrays import Array
from seedline.models.decision import VerdictReason

CONFIDENCE = 0.95
_SAMPLE_COUNT = 20_000
# However many seeds were held out, a lot has its own mix of off-types, and the final network is not the one tested.
_TRANSFER_SD = 0.7  # in log odds: an error rate on the line may well be half or twice the held-out rate
_LOG_ODDS_GRID = np.linspace(-25, 25, 10_001)
_PASSING_REASONS = frozenset({VerdictReason.GOOD.value, VerdictReason.FEED_MISMATCH.value, DIVERTED})
_UNCLASSIFIED_REASONS = frozenset(
    {
        VerdictReason.EDGE.value,
        VerdictReason.UNCLASSIFIED.value,
        MeasurementFailure.DOUBLE.value,
        MeasurementFailure.UNMEASURED.value,
    }
)


@dataclass(frozen=True, slots=True)
class PurityInterval:
    """A median estimate of purity and the bounds of its interval, as fractions."""

    estimate: float
    low: float
    high: float


@dataclass(frozen=True, slots=True)
class ErrorRates:
    """The fractions of held-out good seeds and off-types that the model rejected, and the effective sample sizes."""

    good_loss: float
    off_type_removal: float
    good_evidence: float
    off_type_evidence: float


@dataclass(frozen=True, slots=True)
class PurityEstimate:
    """The purity of the feed and of the accept bin. If either is None, `unavailable_reason` says why."""

    feed: PurityInterval | None = None
    output: PurityInterval | None = None
    unavailable_reason: str | None = None
    rates: ErrorRates | None = None
    confidence: float = CONFIDENCE


class _SeedGroup(NamedTuple):
    seed_count: int
    off_type_fractions: Array  # posterior samples


def estimate_purity(
    counts: Sequence[SeedCount], runs: Sequence[RunRecord], uninspected_seed_count: int
) -> PurityEstimate:
    """Estimate the purity of a lot's feed and accept bin. The same arguments always give the same result.

    `uninspected_seed_count` seeds are assumed to have reached the accept bin at the purity of the feed.
    """
    classified = [count for count in counts if count.reason not in _UNCLASSIFIED_REASONS]
    passed_count = sum(count.seed_count for count in classified if count.reason in _PASSING_REASONS)
    clump_count = sum(count.seed_count for count in classified if count.reason == VerdictReason.CLUMP)
    failed_count = sum(count.seed_count for count in classified) - passed_count - clump_count
    if not (passed_count + failed_count and runs):
        return PurityEstimate(unavailable_reason="No seed was classified.")
    if not (rates := _average_error_rates(runs)):
        return PurityEstimate(
            unavailable_reason="The recipe accepts every class of its model, so no off-type was ever tested."
        )
    if rates.off_type_removal <= rates.good_loss:
        return PurityEstimate(unavailable_reason="The model rejects good seed as often as off-types.", rates=rates)

    rng = np.random.default_rng(0)
    # The held-out loss includes clumps, but this feeder may make more. So from none to all of them count as failed.
    reject_fractions = rng.beta(failed_count + clump_count * rng.random(_SAMPLE_COUNT) + 0.5, passed_count + 0.5)
    # These are samples of the off-type fraction in the feed, in the seeds that passed and in those that failed.
    in_feed, reject_fractions, removals = _sample_posterior(reject_fractions, rates, rng)
    in_passed = in_feed * (1 - removals) / (1 - reject_fractions)
    in_failed = in_feed * removals / reject_fractions
    uninspected = _SeedGroup(uninspected_seed_count, in_feed)
    feed_groups = [
        _SeedGroup(passed_count, in_passed),
        _SeedGroup(failed_count, in_failed),
        _SeedGroup(clump_count, in_feed),
    ]
    feed = _compute_interval(feed_groups, uninspected, rng)

    missed = [count for count in counts if count.disposition == "missed"]
    missed_unclassified_count = sum(
        count.seed_count
        for count in missed
        if count.reason in _UNCLASSIFIED_REASONS or count.reason == VerdictReason.CLUMP
    )
    output_groups = [
        _SeedGroup(sum(count.seed_count for count in counts if count.disposition == "accepted"), in_passed),
        _SeedGroup(sum(count.seed_count for count in missed) - missed_unclassified_count, in_failed),
        _SeedGroup(missed_unclassified_count, in_feed),
    ]
    if not any(group.seed_count for group in output_groups):
        return PurityEstimate(feed, unavailable_reason="No seed was seen to reach the accept bin.", rates=rates)
    return PurityEstimate(feed, _compute_interval(output_groups, uninspected, rng), rates=rates)


def _average_error_rates(runs: Sequence[RunRecord]) -> ErrorRates | None:
    """Average the runs' rates by duration, since counts are not stored by run, and take the smallest sample sizes."""
    removals = [run.off_type_removal for run in runs if run.off_type_removal is not None]
    if len(removals) < len(runs):
        return None
    durations_s = [max(run.until - run.started, 1e-3) for run in runs]
    return ErrorRates(
        good_loss=float(np.average([run.good_loss for run in runs], weights=durations_s)),
        off_type_removal=float(np.average(removals, weights=durations_s)),
        good_evidence=min(run.good_evidence for run in runs),
        off_type_evidence=min(run.off_type_evidence for run in runs),
    )


def _sample_posterior(
    reject_fractions: Array, rates: ErrorRates, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Return joint samples of p, q and `removal`, by importance resampling from the samples of q."""
    q = reject_fractions.clip(1e-9, 1 - 1e-9)
    loss, loss_log_probability = _sample_rate_below(q, rates.good_loss, rates.good_evidence, rng)
    escape, escape_log_probability = _sample_rate_below(1 - q, 1 - rates.off_type_removal, rates.off_type_evidence, rng)
    slope = np.maximum(1 - escape - loss, 1e-12)  # dq/dp, which is removal - loss
    p = ((q - loss) / slope).clip(1e-12, 1 - 1e-12)
    # q was sampled with Jeffreys' prior. This ratio, with the Jacobian 1 / slope, puts that prior on p instead.
    prior_ratio = np.sqrt(q * (1 - q) / np.maximum(p * (1 - p), 1e-3 * q * (1 - q)))
    log_weights = loss_log_probability + escape_log_probability + np.log(prior_ratio / slope)
    weights = np.exp(log_weights - log_weights.max())
    indices = rng.choice(_SAMPLE_COUNT, _SAMPLE_COUNT, p=weights / weights.sum())
    return p[indices], q[indices], 1 - escape[indices]


def _sample_rate_below(
    limits: Array, observed_rate: float, sample_size: float, rng: np.random.Generator
) -> tuple[Array, Array]:
    """For each of `limits`, return a sample of the rate below it, and the log probability that the rate is below it.

    The rate has the Beta distribution for `observed_rate` in `sample_size` trials, widened by `_TRANSFER_SD`.
    Logarithms keep the far tail accurate.
    """
    sample_size /= 1 + sample_size * observed_rate * (1 - observed_rate) * _TRANSFER_SD**2  # the two variances add
    alpha = observed_rate * sample_size + 0.5
    beta = (1 - observed_rate) * sample_size + 0.5
    log_density = -alpha * np.logaddexp(0, -_LOG_ODDS_GRID) - beta * np.logaddexp(0, _LOG_ODDS_GRID)
    log_cdf = np.logaddexp.accumulate(log_density)
    limit_log_odds = np.log(limits / (1 - limits))
    log_probability = np.interp(limit_log_odds, _LOG_ODDS_GRID, log_cdf)
    log_odds = np.interp(log_probability - rng.exponential(size=len(limits)), log_cdf, _LOG_ODDS_GRID)
    return 1 / (1 + np.exp(-np.minimum(log_odds, limit_log_odds))), log_probability


def _compute_interval(counted: list[_SeedGroup], uninspected: _SeedGroup, rng: np.random.Generator) -> PurityInterval:
    """Return the purity of all the groups together. The upper bound allows that no `uninspected` seed passed.

    The bounds cover both the purity of the process and that of these particular seeds, so that a small lot never
    appears exact.
    """

    def sample_purity(groups: list[_SeedGroup]) -> tuple[Array, Array]:
        seed_counts = np.array([[group.seed_count] for group in groups])
        fractions = np.array([group.off_type_fractions for group in groups]).clip(0, 1)
        process_purity = 1 - (seed_counts * fractions).sum(0) / seed_counts.sum()
        realized_purity = 1 - rng.binomial(seed_counts, fractions).sum(0) / seed_counts.sum()
        return process_purity, realized_purity

    tail = (1 - CONFIDENCE) / 2
    samples = sample_purity([*counted, uninspected])
    low = np.quantile(samples, tail, axis=1).min()
    high = np.quantile([*samples, *sample_purity(counted)], 1 - tail, axis=1).max()
    return PurityInterval(float(np.median(samples[0])), float(low), float(high))
