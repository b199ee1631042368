"""Running the checks of `seedline doctor`, and formatting their results.

To add a check, write a function from a `CheckContext` to `CheckResult`s, and list it in `CHECKS`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from rich.text import Text

from seedline.models.io.output import check_outputs_distinct
from seedline.tools.doctor import device_checks, library_checks, link_checks, system_checks
from seedline.tools.doctor.context import CheckContext, CheckResult, HostSystem

_STATUS_STYLES = {"ok": "green", "note": "yellow", "fail": "bold red"}
_TITLE_WIDTH = 19

CheckFunction = Callable[[CheckContext], Iterable[CheckResult]]

CHECKS: tuple[CheckFunction, ...] = (
    library_checks.check_python,
    library_checks.check_libraries,
    library_checks.check_gstreamer,
    system_checks.check_board,
    system_checks.check_power_mode,
    system_checks.check_clocks,
    system_checks.check_gpu,
    system_checks.check_groups,
    system_checks.check_priority,
    link_checks.check_usb_adapters,
    device_checks.check_camera,
    device_checks.check_oscilloscope,
    link_checks.check_ports,
    link_checks.check_links,
    device_checks.check_model,
)


def load_check_context(
    host: HostSystem, profile_path: Path | None, recipe_path: Path | None, output_path: Path | None
) -> CheckContext:
    """Load the profile and the recipe. Both are skipped if NumPy is broken, because the settings import it."""
    check_outputs_distinct([output_path], [profile_path, recipe_path])
    if profile_path is None or library_checks.probe_import(host, "numpy").error:
        return CheckContext(host)
    from seedline.edge.settings.profile import load_profile
    from seedline.tools.config_files import list_referenced_files, load_machine_config

    if recipe_path:
        return CheckContext(host, *load_machine_config(profile_path, recipe_path, output_path))
    profile = load_profile(profile_path)
    check_outputs_distinct([output_path], list_referenced_files(profile))
    return CheckContext(host, profile)


def run_checks(context: CheckContext, checks: Sequence[CheckFunction] = CHECKS) -> Iterator[CheckResult]:
    """Yield the results of `checks` in order. A check that raises an exception yields a failure."""
    for check in checks:
        try:
            yield from check(context)
        except Exception as error:  # the host may be broken in any way, and the other checks must still run
            title = check.__name__.removeprefix("check_").replace("_", " ").capitalize()
            remedy = "Correct any other failure first. If this one remains, report it with this output."
            yield CheckResult("fail", title, f"The check raised {type(error).__name__}: {error}", remedy)


def format_check_result(result: CheckResult) -> Text:
    """Format one result. A table is not used, so that results appear at once and commands are not wrapped."""
    status = (f"{result.status:<6}", _STATUS_STYLES[result.status])
    remedy = f"\n{'':<{7 + _TITLE_WIDTH}}{result.remedy}" if result.remedy else ""
    return Text.assemble(status, (f"{result.title:<{_TITLE_WIDTH}} ", "bold"), result.detail, remedy)


def format_summary(results: Sequence[CheckResult]) -> str:
    """Return the closing line, which names the failed checks."""
    failed_titles = [result.title for result in results if result.status == "fail"]
    return f"\nFailed: {', '.join(failed_titles)}." if failed_titles else "\nNo check failed."
