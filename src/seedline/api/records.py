"""Public functions that read a machine's records. They are safe while the machine runs."""

from seedline.api.configuration import ProfileSource, resolve_profile
from seedline.edge.records import reader
from seedline.edge.records.reader import GateRecord, LotSummary
from seedline.tools.reports import lot_report
from seedline.tools.reports.lot_report import LotReport


def list_lots(machine: ProfileSource) -> list[LotSummary]:
    """Return the lots in the records of `machine`, the latest first."""
    return lot_report.list_lots(resolve_profile(machine))


def read_lot_report(machine: ProfileSource, lot: str | None = None) -> LotReport:
    """Return the report of `lot`, or of the latest lot, from the records of `machine`."""
    return lot_report.build_lot_report(resolve_profile(machine), lot)


def read_gate_records(machine: ProfileSource, lot: str) -> list[GateRecord]:
    """Return the seeds of `lot` in the order in which they passed the gate of the tray station `machine`."""
    return reader.read_gate_records(resolve_profile(machine).records_directory, lot)


def read_order_warnings(machine: ProfileSource, lot: str) -> list[str]:
    """Return the reasons why the accept bin may not hold exactly the gate records of `lot`, in their order."""
    return reader.read_order_warnings(resolve_profile(machine).records_directory, lot)
