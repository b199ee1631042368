"""The `seedline` command. Its exit status is 0 on success, 1 for a device error or a fault, and 2 for invalid input."""

import atexit
import gc
import os
import re
import signal
import sys
from collections.abc import Callable
from typing import Annotated, NoReturn

import typer

from seedline.hardware.errors import DeviceError, RecordingError
from seedline.models.errors import InferenceError, InputError
from seedline.tools.cli.commands import (
    bench,
    calibrate,
    capture,
    classify,
    demo,
    doctor,
    draw,
    evaluate,
    germination,
    machine,
    model,
    records,
    speckle,
    ultrasound,
)
from seedline.tools.cli.training import dispatch

# The keys are the command names, in the order that --help lists them.
_COMMANDS: dict[str, typer.Typer | Callable[..., None]] = {
    "demo": demo.run_demo,
    "capture": capture.capture_samples,
    "train": dispatch.dispatch_training,
    "compare": dispatch.dispatch_comparison,
    "export": model.export_network,
    "quantize": model.quantize_model_file,
    "evaluate": evaluate.evaluate_model_file,
    "inspect": model.inspect_model_file,
    "classify": classify.classify_image_files,
    "sort": machine.sort_offline,
    "run": machine.run_machine,
    "serve": machine.serve_machine,
    "control": machine.send_control_action,
    "safe": machine.turn_outputs_off,
    "report": records.write_lot_report,
    "lots": records.show_lots,
    "speckle": speckle.analyze_speckle,
    "ultrasound": ultrasound.analyze_ultrasound,
    "germination": germination.app,
    "calibrate": calibrate.app,
    "doctor": doctor.run_doctor,
    "bench": bench.run_benchmark,
    "soak": machine.run_soak_test,
    "engine": model.app,
    "draw": draw.generate_synthetic_data,
}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for name, command in _COMMANDS.items():
    if isinstance(command, typer.Typer):
        app.add_typer(command, name=name)
    else:
        summary = re.split(r"(?<=\.)\s", command.__doc__ or "")[0]  # Click would truncate it in the list of commands
        settings = dispatch.PASS_THROUGH if name in ("train", "compare") else {}
        app.command(name, short_help=summary, **settings)(command)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"seedline {version('seedline')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Sort seeds with a camera and a row of air valves. Start with `seedline demo`."""


def main() -> None:
    """Run the command line, and convert expected errors to a message and an exit status."""
    # OpenCV's own threads would compete with the loop, and its log would obscure Seedline's error message.
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    atexit.register(_skip_final_collection)
    # Exiting unwinds the stack, so temporary files are removed.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        app(prog_name="seedline")
    except (InputError, RecordingError) as error:
        _exit_with_error(error, 2)
    except (DeviceError, InferenceError, OSError) as error:
        _exit_with_error(error, 1)


def _skip_final_collection() -> None:
    """Skip the garbage collection at exit, unless torch is loaded, whose bindings would then report leaks."""
    if "torch" not in sys.modules:
        gc.freeze()


def _exit_with_error(error: Exception, status: int) -> NoReturn:
    typer.echo(error, err=True)
    sys.exit(status)
