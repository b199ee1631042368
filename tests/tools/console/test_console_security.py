"""The console's access control. Each server is started by the test, on loopback."""

import socket

import pytest
from conftest import CommandRunner
from console_client import COMMAND_HEADERS, serve_console, write_profile_and_recipe

from seedline.edge.settings.services import PartialProfile
from seedline.hardware.clock import VirtualClock
from seedline.hardware.errors import DeviceError
from seedline.models.errors import InputError
from seedline.tools.console import listener
from seedline.tools.console.web.security import SESSION_LIFETIME_S, SessionSigner

TOKEN = "0123456789abcdef-test"
RESET = {"action": "reset"}


@pytest.fixture(scope="module")
def consoles(tmp_path_factory):
    """A console without a token and one with a token. Their profiles are incomplete, so no machine is opened."""
    unlocked_paths = write_profile_and_recipe(tmp_path_factory.mktemp("open"), belt={"mm_per_px": None})
    (directory := tmp_path_factory.mktemp("locked")).joinpath("token").write_text(TOKEN)
    locked_paths = write_profile_and_recipe(directory, belt={"mm_per_px": None}, console={"token_file": "token"})
    seedline = CommandRunner(tmp_path_factory.mktemp("elsewhere"))
    with serve_console(seedline, *unlocked_paths) as unlocked, serve_console(seedline, *locked_paths) as locked:
        yield unlocked, locked


def open_test_listener(tmp_path, **console):
    return listener.open_listener(PartialProfile.from_file(write_profile_and_recipe(tmp_path, console=console)[0]))


@pytest.mark.parametrize(
    ("console", "message"),
    [
        ({"host": "0.0.0.0"}, "console.host: other computers can reach 0.0.0.0, so it needs a token"),
        ({"token_file": "/dev/null"}, "console.token_file: a token has at least 16 characters"),
        ({"token_file": "absent"}, "console.token_file: .*absent: No such file"),
        ({"token": TOKEN}, "console.token: unknown key. Did you mean token_file"),
    ],
)
def test_insecure_console_settings_are_rejected_before_listening(tmp_path, console, message):
    with pytest.raises(InputError, match=message) as error, open_test_listener(tmp_path, **console):
        pass
    assert TOKEN not in str(error.value)


def test_token_is_read_from_file_and_not_exposed(tmp_path):
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    with open_test_listener(tmp_path, token_file="token") as console_listener:
        assert console_listener.token == TOKEN
        assert TOKEN not in repr(console_listener) + console_listener.url
        assert console_listener.url.startswith("http://127.0.0.1:")


def test_port_in_use_is_an_error_only_if_configured(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as other:
        monkeypatch.setattr(listener, "DEFAULT_PORT", port := other.getsockname()[1])
        with open_test_listener(tmp_path, port=None) as console_listener:
            assert console_listener.server_socket.getsockname()[1] != port
        with (
            pytest.raises(DeviceError, match=f"cannot listen on 127.0.0.1:{port}"),
            open_test_listener(tmp_path, port=port),
        ):
            pass


def test_session_cookie_stays_valid_if_clock_is_set_back():
    later_clock = VirtualClock()
    later_clock.sleep_until(3600)
    cookie = SessionSigner(TOKEN, later_clock).issue_cookie(TOKEN, "")
    assert SessionSigner(TOKEN, VirtualClock()).verify_cookie(cookie) == ""


def test_session_cookie_is_valid_until_expiry_or_token_change():
    signer = SessionSigner(TOKEN, clock := VirtualClock())
    cookie = signer.issue_cookie(TOKEN, "Zoë")
    assert signer.issue_cookie(TOKEN[:-1], "Zoë") is None
    assert signer.verify_cookie(cookie) == SessionSigner(TOKEN, clock).verify_cookie(cookie) == "Zoë"
    assert [signer.verify_cookie(other) for other in ("", "é", f"9{cookie}", cookie[:-1])] == [None] * 4
    assert SessionSigner(TOKEN.upper(), clock).verify_cookie(cookie) is None
    clock.sleep_until(SESSION_LIFETIME_S + 1)
    assert signer.verify_cookie(cookie) is None


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "rebound.example"}, 421),
        ({"Host": "localhost.rebound.example"}, 421),
        ({"Host": "["}, 421),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "document"}, 403),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),  # through an SSH tunnel
    ],
)
def test_cross_site_requests_are_rejected(consoles, headers, status):
    assert consoles[0].send_request("/api/state", headers=headers).status == status
    assert consoles[0].send_request("/api/command", RESET, COMMAND_HEADERS | headers).status == status


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (RESET, {"Content-Type": "application/json"}, 403),
        (RESET, {"Content-Type": "text/plain", "X-Seedline": "1"}, 403),
        (b"{", None, 400),
        (["reset"], None, 400),
        ({"action": ["reset"]}, None, 400),
        ({"action": "packml", "value": "START"}, None, 400),
        ({"action": "sensitivity", "value": "strict"}, None, 409),
        ({"action": "lot", "value": "x" * 5000}, None, 413),
    ],
)
def test_command_requires_small_json_body_and_custom_header(consoles, body, headers, status):
    response = consoles[0].send_request("/api/command", body, headers)
    assert (response.status, response.json["done"]) == (status, False)


def test_page_forbids_framing_and_external_resources(consoles):
    page = consoles[0].send_request("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"})
    assert page.status == 200
    assert {"default-src 'none'", "frame-ancestors 'none'"} <= set(page.headers["Content-Security-Policy"].split("; "))
    assert "Access-Control-Allow-Origin" not in page.headers
    assert consoles[0].send_request("/../security.py").status == 404


def test_api_requires_sign_in_if_token_is_set(consoles):
    locked = consoles[1]
    for path in ("state", "picture", "lots", "report.html", "service/task", "service/reports", f"state?token={TOKEN}"):
        assert locked.send_request(f"/api/{path}").status == 401
    assert locked.send_request("/api/command", RESET).status == 401
    rejected = locked.send_request("/api/sign-in", {"token": TOKEN.upper()})
    assert (rejected.status, rejected.headers["Set-Cookie"]) == (403, None)

    cookie, *attributes = locked.send_request("/api/sign-in", {"token": TOKEN}).headers["Set-Cookie"].split("; ")
    assert {"HttpOnly", "SameSite=strict"} <= set(attributes)
    assert TOKEN not in cookie
    assert locked.send_request("/api/command", RESET, COMMAND_HEADERS | {"Cookie": cookie}).status == 200
    assert locked.send_request("/api/state", headers={"Cookie": cookie, "Host": "rebound.example"}).status == 421
