"""The options of every command that reads traces."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from seedline.models.errors import InputError
from seedline.models.heat_damage.options import (
    EEMD_NOISE_RATIO,
    EEMD_TRIAL_COUNT,
    HIGH_BAND_HZ,
    LOW_BAND_HZ,
    format_band,
    parse_band,
    parse_frequency,
)
from seedline.tools.cli.options import RandomSeed

if TYPE_CHECKING:
    from seedline.models.heat_damage.trace_features import TraceAnalysisConfig

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class TraceOptions:
    """The command-line options for reading and analyzing traces. A field's name is its flag."""

    sample_rate: Annotated[
        str | None, typer.Option(metavar="RATE", help="The sample rate of files that have none, such as 100MHz.")
    ] = None
    channel: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The probe's channel, such as 2 or CH2. `mean` averages all. Default: the first."
        ),
    ] = None
    low_band: Annotated[
        str | None,
        typer.Option(metavar="BAND", help=f"The band of the low-band energy. Default: {format_band(LOW_BAND_HZ)}."),
    ] = None
    high_band: Annotated[
        str | None,
        typer.Option(metavar="BAND", help=f"The band of the high-band energy. Default: {format_band(HIGH_BAND_HZ)}."),
    ] = None
    trials: Annotated[
        int, typer.Option(metavar="N", min=2, max=10_000, help="How many noisy copies of a trace EEMD averages.")
    ] = EEMD_TRIAL_COUNT
    noise: Annotated[
        float, typer.Option(metavar="X", min=0, max=2, help="EEMD's added noise, over the trace's standard deviation.")
    ] = EEMD_NOISE_RATIO
    denoise: Annotated[bool, typer.Option("--denoise/--raw", help="Leave out the modes that are noise or drift.")] = (
        True
    )
    seed: RandomSeed = 0

    @property
    def sample_rate_hz(self) -> float | None:
        """The parsed `--sample-rate`, or None if it was omitted."""
        return _parse_option("--sample-rate", parse_frequency, self.sample_rate)

    @property
    def analysis_config(self) -> "TraceAnalysisConfig":
        """The parameters of feature extraction."""
        from seedline.models.heat_damage.trace_features import TraceAnalysisConfig

        if not self.noise >= 0:
            raise InputError(f"--noise: {self.noise} is not a number from 0 to 2.")
        return TraceAnalysisConfig(
            low_band_hz=_parse_option("--low-band", parse_band, self.low_band) or LOW_BAND_HZ,
            high_band_hz=_parse_option("--high-band", parse_band, self.high_band) or HIGH_BAND_HZ,
            trial_count=self.trials,
            noise_ratio=self.noise,
            denoise=self.denoise,
            seed=self.seed,
        )

    @property
    def explicit_bands(self) -> list[str]:
        """The names of the bands that the user set."""
        return [name for name, band in (("low", self.low_band), ("high", self.high_band)) if band]


def _parse_option(option: str, parse: Callable[[str], T], text: str | None) -> T | None:
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise InputError(f"{option}: {error}") from None
