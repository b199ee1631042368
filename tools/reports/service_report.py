"""The service report of a calibration, as HTML."""

from seedline.calibration.report import ServiceReport
from seedline.tools.output.html import load_template


def render_service_report(report: ServiceReport) -> str:
    """Return `report` as one self-contained, printable HTML page."""
    return load_template("service_report.html").render(report=report)
