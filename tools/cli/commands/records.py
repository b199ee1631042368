"""The commands that read the records: `lots` and `report`."""

from pathlib import Path
from typing import Annotated

import typer

from seedline.tools.cli.options import JsonFile, MachineFile


def show_lots(
    machine: MachineFile,
    last: Annotated[int, typer.Option(min=1, metavar="N", help="How many to show. The JSON holds them all.")] = 20,
    json: JsonFile = None,
) -> None:
    """List a machine's lots, the latest first."""
    from seedline.edge.reports.export import REPORT_FORMAT_VERSION, serialize_lot
    from seedline.models.io.output import open_json_output
    from seedline.tools.output.terminal import console
    from seedline.tools.reports.lot_report import list_lots, load_report_profile
    from seedline.tools.reports.terminal_summary import build_lot_table

    lots = list_lots(load_report_profile(machine, json), None if json else last + 1)
    with open_json_output(json) as write_json:
        write_json({"version": REPORT_FORMAT_VERSION, "lots": [serialize_lot(lot) for lot in lots]})
    console.print(build_lot_table(lots[:last]) if lots else "There are no lots yet. `seedline run` makes one.")
    if len(lots) > last:
        console.print(f"These are the latest {last}. --last shows more.")


def write_lot_report(
    machine: MachineFile,
    lot: Annotated[str | None, typer.Argument(metavar="[LOT]", help="Default: the latest.")] = None,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The HTML report. Default: under `reports` in the records directory."),
    ] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the statistics as a table.")] = None,
    json: JsonFile = None,
    crops: Annotated[
        Path | None,
        typer.Option(metavar="DIRECTORY", help="Export the sampled crops as class directories for training."),
    ] = None,
) -> None:
    """Report on a lot: whether it may be contaminated, its accounts, purity and alarms."""
    from seedline.models.io.output import check_outputs_distinct, open_binary_output, open_json_output
    from seedline.tools.output.terminal import console
    from seedline.tools.reports.crop_export import export_crops
    from seedline.tools.reports.lot_report import build_lot_report, load_report_profile
    from seedline.tools.reports.terminal_summary import build_lot_summary

    profile = load_report_profile(machine, html, csv, json, crops)
    report = build_lot_report(profile, lot)
    html = html or profile.records_directory / "reports" / f"{report.file_stem}.html"
    check_outputs_distinct([html, csv, json])
    with (
        open_binary_output(html) as html_file,
        open_binary_output(csv) as csv_file,
        open_json_output(json) as write_json,
    ):
        messages = export_crops(profile, report.statistics.lot.lot, crops) if crops else []
        html_file.write(report.to_html().encode(errors="replace"))
        if csv:
            csv_file.write(report.to_csv().encode(errors="replace"))
        if json:
            write_json(report.to_json())
    console.print(build_lot_summary(report.statistics))
    console.print("", *messages, f"Report: {html}", sep="\n")
