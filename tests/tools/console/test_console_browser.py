"""End-to-end tests of the console in Chromium."""

import csv
import json
import os
import re
import shutil

import pytest
import yaml
from console_client import (
    BELT_COIL,
    EMERGENCY_STOP_OK_INPUT,
    FEEDER_COIL,
    TIMEOUT_S,
    WHEAT_RECIPE,
    open_wired_machine,
    poll_until_truthy,
    serve_console,
    write_profile_and_recipe,
)
from playwright.sync_api import expect, sync_playwright

from seedline.calibration.procedures import STEPS
from seedline.calibration.self_test import generate_faulty_profile

pytestmark = pytest.mark.browser
expect.set_options(timeout=1e3 * TIMEOUT_S)

DESKTOP = (1280, 800)
LANDSCAPE = (1024, 768)
PORTRAIT = (768, 1024)
SPECIAL_CHARACTER_NAME = '=1+1 <img src=x> "A/B" &amp; é'
NONZERO_COUNT = re.compile(r"^[1-9]")
TOKEN = "0123456789abcdef-test"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on the PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page on which any script error or content security policy violation fails the test."""
    errors = []
    with browser.new_context(viewport=dict(zip(("width", "height"), DESKTOP, strict=True))) as context:
        context.set_default_timeout(1e3 * TIMEOUT_S)
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        yield context.new_page()
    assert errors == []


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def expect_state(page):
    return expect(page.locator("#state"))


def assert_fits_viewports(page):
    for width, height in (PORTRAIT, LANDSCAPE, DESKTOP):
        page.set_viewport_size({"width": width, "height": height})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        sizes = page.locator("button, a, input").evaluate_all("all => all.map(one => one.offsetHeight)")
        assert min(size for size in sizes if size) >= 44


def test_operator_sorts_lot_from_sign_in_to_report(seedline, tmp_path, page):
    (tmp_path / "token").write_text(TOKEN)
    config_paths = write_profile_and_recipe(tmp_path, console={"token_file": "token"})
    (tmp_path / "<b>oats.yaml").write_text(yaml.safe_dump(WHEAT_RECIPE | {"accept": ["wild-oat"]}))
    with serve_console(seedline, *config_paths) as console:
        page.goto(console.url)
        page.get_by_label("Your name").fill("Ana")
        page.get_by_label("token").fill("a guess")
        page.keyboard.press("Enter")
        expect(page.get_by_text("not this machine's token")).to_be_visible()
        page.get_by_label("token").fill(TOKEN)
        page.keyboard.press("Enter")
        expect_state(page).to_have_text("Stopped")

        get_button(page, "Change lot").click()
        page.get_by_label("Lot name").fill(SPECIAL_CHARACTER_NAME)
        page.keyboard.press("Enter")
        expect(page.locator("#lot")).to_have_text(SPECIAL_CHARACTER_NAME)
        get_button(page, "Start").click()
        expect_state(page).to_have_text("Sorting")
        expect(get_button(page, "Change recipe")).to_be_disabled()
        expect(page.get_by_role("img", name=re.compile(r"[1-9]\d* accepted, [1-9]\d* rejected"))).to_be_visible()
        expect(page.locator("#ejected")).to_have_text(NONZERO_COUNT)
        expect(page.get_by_role("listitem")).to_have_count(12)
        assert_fits_viewports(page)

        get_button(page, "Adjust sensitivity").click()
        expect(page.get_by_role("slider")).to_be_focused()
        page.keyboard.press("Home")
        expect(page.get_by_text("Give up at most 0.1% of good seed")).to_be_visible()
        lowest_preset = page.request.get(f"{console.url}api/sensitivity").json()["settings"][0]
        expect(page.locator("#expected-loss")).to_have_text(f"{lowest_preset['expected_loss']:.2%}")
        expect(page.locator("#expected-purity")).to_contain_text("%")
        expect(page.locator("#good-loss")).to_have_text("Up to 1% loss")
        get_button(page, "Apply").click()
        expect(page.locator("#good-loss")).to_have_text("Up to 0.1% loss")
        get_button(page, "Finish lot").click()
        expect_state(page).to_have_text("Lot finished")

        get_button(page, "Change recipe").click()
        page.get_by_label("<b>oats.yaml").check()
        get_button(page, "Use recipe").click()
        expect(page.locator("#recipe")).to_have_text("<b>oats.yaml")
        get_button(page, "Confirm clean-out").click()
        expect(page.get_by_role("heading", name="Clean out due")).to_be_hidden()

        page.get_by_role("link", name="Reports").click()
        with page.expect_popup() as popup:
            page.get_by_role("link", name=f"Report of {SPECIAL_CHARACTER_NAME}").click()
        expect(popup.value.get_by_role("heading", level=1)).to_contain_text(SPECIAL_CHARACTER_NAME)
        expect(popup.value.get_by_text("Ana, console at 127.0.0.1: sensitivity 0.001")).to_be_attached()
        popup.value.close()
        with page.expect_download() as download:
            page.get_by_role("link", name="JSON of").click()
        report = json.loads(download.value.path().read_text())
        assert (report["lot"], report["status"], len(report["runs"])) == (SPECIAL_CHARACTER_NAME, "completed", 2)
        assert report["seen"] == report["accepted"] + report["ejected"] + report["missed"] > 0
        with page.expect_download() as download:
            page.get_by_role("link", name="CSV of").click()
        assert ["lot", "", "lot", f"'{SPECIAL_CHARACTER_NAME}"] in csv.reader(
            download.value.path().read_text("utf-8").splitlines()
        )
        assert page.locator("main img, main b b").count() == 0


def test_page_shows_alarm_remedy_and_clears_status_on_connection_loss(seedline, write_config, page):
    with (
        open_wired_machine(write_config) as (machine, recipe, module, outputs),
        serve_console(seedline, machine, recipe) as console,
    ):
        page.goto(console.url)
        get_button(page, "Start").click()
        poll_until_truthy(lambda: {FEEDER_COIL, BELT_COIL} <= outputs.on)
        module.inputs = set()
        expect_state(page).to_have_text("Aborted")
        alarms = expect(page.get_by_role("region", name="Alarms"))
        alarms.to_contain_text("The emergency stop was pressed.")
        alarms.to_contain_text("release the button, and reset.")
        poll_until_truthy(lambda: outputs.on == set())
        assert_fits_viewports(page)
        get_button(page, "Reset").click()
        expect(page.get_by_text("The emergency stop is still pressed.")).to_be_visible()

        module.inputs = {EMERGENCY_STOP_OK_INPUT}
        poll_until_truthy(
            lambda: get_button(page, "Start").is_visible() or page.locator("#reset").dispatch_event("click")
        )
        get_button(page, "Start").click()
        expect_state(page).to_have_text("Sorting")
        expect(page.locator("#accepted")).to_have_text(NONZERO_COUNT)
        console.process.kill()
        console.process.communicate()
        expect_state(page).to_have_text("No connection")
        expect(page.locator("#accepted")).not_to_have_text(NONZERO_COUNT)
        expect(page.get_by_text("No image")).to_be_visible()
        expect(get_button(page, "Start")).to_be_disabled()


def wait_for_next_question(page, after=""):
    """Wait for an answerable question other than `after`. Return its number, or None if the task has ended."""
    selector = f'#question:not([data-number="{after}"]) button:enabled'
    expect(page.locator(f"{selector}, #task-result p").first).to_be_visible()
    return page.locator("#question").get_attribute("data-number") or None


def test_blank_profile_is_calibrated_saved_and_rolled_back(seedline, tmp_path, page):
    machine, recipe = write_profile_and_recipe(tmp_path)
    blank_profile = generate_faulty_profile(1, chute_sensor=True, spread_ms=0) | {"belt": {}, "console": {"port": 0}}
    machine.write_text(original_text := f"# Line 1\n{yaml.safe_dump(blank_profile, sort_keys=False)}")
    with serve_console(seedline, machine, recipe) as console:
        page.goto(f"{console.url}#service")
        expect_state(page).to_have_text("Not ready")
        expect(page.get_by_role("region", name="Alarms")).to_contain_text("belt.mm_per_px: this key is required")
        assert_fits_viewports(page)
        with page.expect_download() as download:
            get_button(page, "Download").click()
        assert download.value.path().read_bytes().startswith(b"%PDF")

        get_button(page, "Calibrate").click()
        expect_state(page).to_have_text("In service")
        number = wait_for_next_question(page)
        page.reload()
        assert wait_for_next_question(page) == number
        while number:
            if page.get_by_text("Save this change?").is_visible():
                expect(page.locator("pre .good", has_text="mm_per_px").first).to_be_visible()
                assert machine.read_text() == original_text
                assert_fits_viewports(page)
            page.locator("#question .primary").click()  # on a simulated machine, the suggested answer is correct
            number = wait_for_next_question(page, number)
        expect(page.locator("#task-result")).to_contain_text("The profile was saved.")
        badges = set(page.locator("summary:has(.badge)").all_text_contents())
        *steps, final_step = STEPS
        assert badges >= {f"{step.title}{'Failed' if step.name == 'valves' else 'Passed'}" for step in steps}
        # This step sorts in real time, so its result depends on the load. Other tests check it in virtual time.
        assert any(badge.startswith(final_step.title) for badge in badges)
        assert page.locator("#entries img").evaluate_all("all => all.length && all.every(one => one.naturalWidth)")
        saved = yaml.safe_load(machine.read_text())
        assert saved["belt"]["mm_per_px"] == pytest.approx(blank_profile["simulation"]["mm_per_px"], rel=0.003)
        assert saved["ejector"]["out_of_service"] == blank_profile["simulation"]["dead"]
        with page.expect_popup() as popup:
            page.get_by_role("link", name="Service report").click()
        expect(popup.value.get_by_text("console at 127.0.0.1")).to_be_visible()
        popup.value.close()
        expect_state(page).to_have_text("Stopped")

        get_button(page, "Close").click()
        expect(page.get_by_role("link", name="Open")).to_have_count(1)
        get_button(page, "Check").click()
        get_button(page, "Cancel").click()
        expect(page.locator("#task-result")).to_contain_text("Nothing was changed.")
        get_button(page, "Close").click()
        get_button(page, "Roll back").click()
        get_button(page, "Yes").click()
        expect_state(page).to_have_text("Not ready")
        assert machine.read_text() == original_text
