"""Rate-limited requests that notify the sorter process that a page is still open."""

import asyncio
import math
import time

from seedline.edge.gateway.actions import MachineAction
from seedline.edge.gateway.messages import MachineReply, MachineRequest
from seedline.edge.gateway.process import GatewayClient

_KEEPALIVE_INTERVAL_S = 0.9


class KeepaliveSender:
    """Sends one action at a limited rate, however many pages are open and however often they poll."""

    def __init__(self, gateway: GatewayClient, action: MachineAction) -> None:
        self._gateway = gateway
        self._request = MachineRequest(action, None, "console")
        self._last_sent_s = -math.inf
        self._pending_request: asyncio.Task[MachineReply] | None = None

    def send_keepalive(self) -> None:
        """Send the action if it is due, without waiting.

        At most one request is pending, so a busy loop gets no backlog.
        """
        if time.monotonic() > self._last_sent_s + _KEEPALIVE_INTERVAL_S and (
            not self._pending_request or self._pending_request.done()
        ):
            self._last_sent_s = time.monotonic()
            self._pending_request = asyncio.create_task(self._gateway.send_request(self._request))
