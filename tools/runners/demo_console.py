"""`seedline demo --console`: serve a simulated machine from temporary files, to try every console feature."""

import os
import shutil
import tempfile
import threading
import webbrowser
from pathlib import Path

import yaml

from seedline.edge.gateway.actions import MachineAction
from seedline.edge.gateway.messages import MachineRequest
from seedline.tools.config_files import DEMO_MACHINE, DEMO_RECIPE, get_tray_demo_paths
from seedline.tools.output.terminal import console
from seedline.tools.runners.daemon import serve_machine

_SECOND_RECIPE = {"model": "wheat.model", "accept": ["wheat", "shrivelled"], "good_loss": 0.005}


def run_demo_console(random_seed: int, tray_sensors: str | None) -> None:
    """Serve the demo belt, or the tray station with `tray_sensors`, until Ctrl-C."""
    source_path = get_tray_demo_paths(tray_sensors)[0] if tray_sensors else DEMO_MACHINE
    profile = yaml.safe_load(source_path.read_bytes())
    profile["simulation"] |= {"seconds": None, "random_seed": random_seed}
    with tempfile.TemporaryDirectory() as directory:
        profile_path = Path(directory, "demo.yaml")
        profile_path.write_text(yaml.safe_dump(profile, sort_keys=False))
        for model_path in source_path.parent.glob("*.model"):
            shutil.copy(model_path, directory)
        if tray_sensors:
            for tray_recipe_path in source_path.parent.glob("tray-*.yaml"):
                shutil.copy(tray_recipe_path, directory)
            recipe_path = Path(directory, get_tray_demo_paths(tray_sensors)[1].name)
        else:
            recipe_path = shutil.copyfile(DEMO_RECIPE, Path(directory, "seed-wheat.yaml"))
            recipe_path.with_name("feed-wheat.yaml").write_text(yaml.safe_dump(_SECOND_RECIPE))
        description = "seeds on a simulated tray station" if tray_sensors else "wheat on a simulated line"
        console.print(f"Sorting {description} until Ctrl-C. Nothing is kept afterwards.")
        serve_machine(
            profile_path,
            recipe_path,
            _open_browser,
            [MachineRequest(MachineAction.OPEN_LOT, "demo", "demo"), MachineRequest(MachineAction.START, None, "demo")],
        )


def _open_browser(url: str) -> None:
    """Open `url` if there is a desktop. Without one, `webbrowser` would start a text browser in the terminal."""
    if any(os.environ.get(name) for name in ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")):
        threading.Thread(target=webbrowser.open, args=(url,), name="browser", daemon=True).start()
