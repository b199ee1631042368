"""The Prometheus exporter. docs/plant-links.md lists its metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from seedline.edge.gateway.messages import MachineStatus
from seedline.edge.gateway.process import GatewayClient
from seedline.edge.settings.services import MetricsSettings
from seedline.edge.supervision.alarms import Alarm
from seedline.hardware.errors import DeviceError
from seedline.models.adaptation.correction import NO_CORRECTION


def build_metrics(status: MachineStatus) -> Iterator[Metric]:
    """Yield the metric families for `status`."""
    gauges = {
        "state": ("The PackML state's number", status.state),
        "lot_blind_seconds": (
            "Time in this lot during which seed may have passed uninspected",
            status.lot_uninspected_s,
        ),
        "temperature_celsius": ("The computer's hottest zone", status.temperature_c),
    }
    yield from (
        GaugeMetricFamily(f"seedline_{name}", *help_and_value)
        for name, help_and_value in gauges.items()
        if help_and_value[1] is not None
    )
    if status.station == "belt":
        yield from _build_belt_metrics(status)

    seed_counter = CounterMetricFamily("seedline_seeds", "Seeds by disposition", labels=["fate"])
    for disposition, count in status.seed_counts.items():
        seed_counter.add_metric([disposition], count)
    alarms = GaugeMetricFamily("seedline_alarm", "1 while the alarm is active", labels=["code", "alarm", "reaction"])
    for alarm in Alarm:
        alarms.add_metric([str(alarm.code), alarm.name.lower(), alarm.reaction.value], int(alarm in status.alarms))
    job_info = GaugeMetricFamily(
        "seedline_job_info", "The current lot, recipe and runtime", labels=["lot", "recipe", "runtime"]
    )
    job_info.add_metric([status.lot or "", status.recipe, status.runtime], 1)
    yield from (seed_counter, alarms, job_info)


def _build_belt_metrics(status: MachineStatus) -> Iterator[Metric]:
    correction = status.correction or NO_CORRECTION
    gauges = {
        "correction_exposure_ratio": ("The camera's exposure, relative to the training images", correction.exposure),
        "correction_gamma": ("The exponent of the camera's response, relative to the same", correction.gamma),
        "belt_speed_meters_per_second": ("As measured from the seeds", status.belt_speed_mm_s / 1e3),
        "feed_rate_ratio": ("The feeder's setting, as a fraction of its working rate", status.feed_rate),
        "latency_p99_seconds": ("From exposure to scheduled pulse, since the start", status.latency_ms["p99"] / 1e3),
    }
    yield from (GaugeMetricFamily(f"seedline_{name}", *help_and_value) for name, help_and_value in gauges.items())
    counters = {
        "frames": ("Frames received", status.frame_count),
        "frames_dropped": ("Frames exposed and never received", status.frames_dropped),
        "pulses_fired": ("Pulses fired", status.pulses_fired),
        "pulses_missed": ("Pulses dropped, or not known to have fired", status.pulses_missed),
    }
    yield from (CounterMetricFamily(f"seedline_{name}", *help_and_value) for name, help_and_value in counters.items())


class _StatusCollector(Collector):
    def __init__(self, gateway: GatewayClient) -> None:
        self._gateway = gateway

    def collect(self) -> Iterator[Metric]:
        """Return the current metrics, or none while the machine is closed."""
        return build_metrics(self._gateway.status) if self._gateway.status else iter(())


async def serve_metrics(settings: MetricsSettings, gateway: GatewayClient) -> object:
    """Start the metrics server and return it. Raise DeviceError if it cannot listen."""
    registry = CollectorRegistry()
    registry.register(_StatusCollector(gateway))
    try:
        return start_http_server(settings.port, settings.host, registry)
    except OSError as error:
        raise DeviceError(
            f"Metrics cannot be served on {settings.host}:{settings.port}: {error.strerror}. Check the metrics section."
        ) from None
