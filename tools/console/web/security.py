"""The console's access control: host and origin checks, security headers and signed session cookies."""

import hashlib
import hmac
import ipaddress
import socket
from urllib.parse import urlsplit

from itsdangerous import BadData, URLSafeSerializer
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from seedline.hardware.clock import Clock, MonotonicClock
from seedline.tools.console.listener import ConsoleListener
from seedline.tools.console.web.json_http import build_error_response, build_json_response, read_json_body


class SessionSigner:
    """Issues and verifies session cookies. They are signed with the token and not stored, so they survive a restart."""

    def __init__(self, token: str, clock: Clock) -> None:
        self._token_hash = _hash_token(token)
        self._clock = clock
        self._serializer = URLSafeSerializer(
            self._token_hash, salt="console-session", signer_kwargs={"digest_method": hashlib.sha256}
        )

    def issue_cookie(self, token: str, user_name: str) -> str | None:
        """Return a cookie for `user_name`, or None if `token` is wrong.

        Hashes are compared in constant time, so the response time reveals nothing, not even the token's length.
        """
        if not hmac.compare_digest(_hash_token(token), self._token_hash):
            return None
        # Not a timed serializer, which would reject every session if the computer's clock were set back.
        return self._serializer.dumps([int(self._clock.get_wall_time_s()) + SESSION_LIFETIME_S, user_name])

    def verify_cookie(self, cookie: str) -> str | None:
        """Return the cookie's user name, which may be empty, or None if the cookie is invalid or has expired."""
        if not cookie.isascii():
            return None
        try:
            expiry_s, user_name = self._serializer.loads(cookie)
        except BadData:
            return None
        return str(user_name) if self._clock.get_wall_time_s() < expiry_s else None


def _hash_token(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="backslashreplace")).digest()


SESSION_LIFETIME_S = 30 * 24 * 3600
SIGN_IN_PATH = "/api/sign-in"
_MAX_USER_NAME_LENGTH = 40
_DENY_ALL_POLICY = "default-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
REPORT_POLICY = f"{_DENY_ALL_POLICY}; style-src 'unsafe-inline'; img-src data:"
_PAGE_POLICY = f"{_DENY_ALL_POLICY}; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'"
_SECURITY_HEADERS = {
    "content-security-policy": _PAGE_POLICY,
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


class SecurityMiddleware:
    """Rejects cross-site requests and, if there is a token, API requests without a session.

    It sets `request.state.requester` on each API request that it forwards, for the records.
    """

    def __init__(self, app: ASGIApp, listener: ConsoleListener) -> None:
        self._app = app
        self._signer = SessionSigner(listener.token, MonotonicClock()) if listener.token else None
        host_names = ["localhost", *listener.host_names]
        if listener.token:
            host_names += [socket.gethostname(), f"{socket.gethostname()}.local"]
        self._host_names = {name.lower() for name in host_names}
        self._cookie_name = (
            f"seedline-{listener.server_socket.getsockname()[1]}"  # a browser shares cookies between ports
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Check one request, forward or reject it, and add the security headers to the response."""

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        request = Request(scope, receive)
        try:
            self._check_origin(request)
            if self._signer and (request.method, scope["path"]) == ("POST", SIGN_IN_PATH):
                responder: ASGIApp = self._create_session(self._signer, await read_json_body(request))
            else:
                if scope["path"].startswith("/api/"):  # the static files contain no machine data
                    request.state.requester = self._identify_requester(request)
                responder = self._app
        except HTTPException as error:
            responder = build_error_response(error.status_code, error.detail)
        await responder(scope, receive, send_with_headers)

    def _check_origin(self, request: Request) -> None:
        headers = request.headers
        host = headers.get("host", "")
        if not self._is_allowed_host(host):
            raise HTTPException(421, "That host name is not allowed. Use its address, or set console.names.")
        # A link on another site may only open the start page.
        opens_page = (request.method, request.scope["path"], headers.get("sec-fetch-dest")) == ("GET", "/", "document")
        is_cross_site = headers.get("sec-fetch-site") not in (None, "none", "same-origin") and not opens_page
        if is_cross_site or headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            raise HTTPException(403, "Another site's page may not use the console.")
        # Either header makes a cross-site request need a CORS preflight, which is never granted.
        is_json = headers.get("content-type", "").partition(";")[0] == "application/json"
        if request.method not in ("GET", "HEAD") and not (is_json and "x-seedline" in headers):
            raise HTTPException(403, "A command is JSON, with the header X-Seedline.")

    def _is_allowed_host(self, host: str) -> bool:
        """Return whether `host` is a configured name, a loopback address or, with a token, any IP address.

        The owner of any other name could point it at this computer and become the same origin (DNS rebinding).
        """
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._host_names or ipaddress.ip_address(name).is_loopback or self._signer is not None
        except ValueError:
            return False

    def _identify_requester(self, request: Request) -> str:
        location = f"console at {request.client.host}" if request.client else "console"
        name = self._signer.verify_cookie(request.cookies.get(self._cookie_name, "")) if self._signer else ""
        if name is None:
            raise HTTPException(401, "Sign in with this machine's token.")
        return f"{name}, {location}" if name else location

    def _create_session(self, signer: SessionSigner, fields: dict[str, str]) -> Response:
        name = fields.get("name", "").strip()
        if len(name) > _MAX_USER_NAME_LENGTH or not name.isprintable():
            raise HTTPException(400, f"A name has at most {_MAX_USER_NAME_LENGTH} printable characters.")
        if not (cookie := signer.issue_cookie(fields.get("token", "").strip(), name)):
            raise HTTPException(403, "That is not this machine's token.")
        response = build_json_response({"done": True, "text": ""})
        response.set_cookie(self._cookie_name, cookie, max_age=SESSION_LIFETIME_S, httponly=True, samesite="strict")
        return response
