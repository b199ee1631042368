"""JSON request bodies and responses of the console's API."""

import json

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

_MAX_BODY_BYTES = 4096


def build_json_response(content: object, status: int = 200) -> Response:
    """Return `content` as JSON. It is escaped to ASCII, so it can hold a file name that is not valid UTF-8."""
    return Response(json.dumps(content, separators=(",", ":")), status, media_type="application/json")


def build_error_response(status: int, text: str) -> Response:
    """Return a failed reply with the HTTP `status` and the message `text`."""
    return build_json_response({"done": False, "text": text}, status)


async def read_json_body(request: Request) -> dict[str, str]:
    """Parse the body as a JSON object of strings. Raise HTTPException if it is too large or malformed."""
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MAX_BODY_BYTES:
            raise HTTPException(413, f"A request has at most {_MAX_BODY_BYTES} bytes.")
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not (isinstance(fields, dict) and all(isinstance(value, str) for value in fields.values())):
        raise HTTPException(400, "Send a JSON object whose values are strings.")
    return fields
