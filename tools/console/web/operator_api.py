"""The API routes of the operator's page, and the command route that every page uses."""

import asyncio
import time
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request as WebRequest
from starlette.responses import Response
from starlette.routing import Route

from seedline.edge.gateway.actions import CONSOLE_ACTIONS, MachineAction
from seedline.edge.gateway.control_socket import serialize_status
from seedline.edge.gateway.messages import MachineRequest
from seedline.edge.gateway.process import GatewayClient
from seedline.edge.supervision.state_machine import AT_REST_STATES
from seedline.models.errors import InputError
from seedline.tools.console import recipes
from seedline.tools.console.messages import BeltSnapshot, RecipeOptions, TraySnapshot, UnavailableStatus
from seedline.tools.console.web.image_encoding import serialize_snapshot
from seedline.tools.console.web.json_http import build_error_response, build_json_response, read_json_body
from seedline.tools.console.web.keepalive import KeepaliveSender

_STATUS_TIMEOUT_S = 3.0
_ALWAYS_FORWARDED_ACTIONS = frozenset({MachineAction.STOP, MachineAction.CANCEL_TASK})


def get_recipe_options(gateway: GatewayClient) -> RecipeOptions:
    """Return the latest recipe options. Raise HTTPException if the machine is closed."""
    options: RecipeOptions | None = gateway.latest_messages.get(RecipeOptions.TOPIC)
    if not (options and gateway.status):
        raise HTTPException(409, "The machine is not ready.")
    return options


class OperatorApi:
    """Routes for the machine's state, the live view, the recipe list and commands."""

    def __init__(self, profile_path: Path, gateway: GatewayClient) -> None:
        self._gateway = gateway
        self._machine_name = profile_path.stem
        self._live_view_keepalive = KeepaliveSender(gateway, MachineAction.RENEW_LIVE_VIEW)
        self._cached_snapshot: tuple[BeltSnapshot | TraySnapshot, bytes] | None = None
        self.routes = [
            Route("/api/state", self._get_state),
            Route("/api/picture", self._get_snapshot),
            Route("/api/recipes", self._list_recipes),
            Route("/api/command", self._post_command, methods=["POST"]),
        ]

    @property
    def _is_unresponsive(self) -> bool:
        return self._gateway.status is not None and time.monotonic() > self._gateway.last_received_s + _STATUS_TIMEOUT_S

    async def _get_state(self, _: WebRequest) -> Response:
        status = self._gateway.status
        options = self._gateway.latest_messages.get(RecipeOptions.TOPIC)
        state: dict[str, object] = {"machine": self._machine_name}
        if self._is_unresponsive:
            state["absence"] = {"kind": "silent"}
        elif status and options:
            recipe_fields = {
                "accept": options.accept,
                "good_loss": options.good_loss,
                "serviceable": options.serviceable,
            }
            state["status"] = {**serialize_status(status), **recipe_fields, "at_rest": status.state in AT_REST_STATES}
        else:
            unavailable = self._gateway.latest_messages.get(UnavailableStatus.TOPIC) or UnavailableStatus("opening")
            state["absence"] = unavailable.to_json()
        return build_json_response(state)

    async def _get_snapshot(self, request: WebRequest) -> Response:
        """Return the latest snapshot, or only its key if that equals the query parameter `after`."""
        if self._gateway.status:
            self._live_view_keepalive.send_keepalive()
        snapshot: BeltSnapshot | TraySnapshot | None = self._gateway.latest_messages.get(BeltSnapshot.TOPIC)
        if not (snapshot and self._gateway.status) or time.monotonic() > snapshot.stale_s:
            return build_json_response({"key": None})
        key = str(snapshot.stale_s)
        if request.query_params.get("after") == key:
            return build_json_response({"key": key})
        if not self._cached_snapshot or self._cached_snapshot[0] is not snapshot:
            self._cached_snapshot = (
                snapshot,
                bytes(build_json_response({"key": key} | serialize_snapshot(snapshot)).body),
            )
        return Response(self._cached_snapshot[1], media_type="application/json")

    async def _list_recipes(self, _: WebRequest) -> Response:
        options = get_recipe_options(self._gateway)
        choices = await asyncio.to_thread(recipes.list_selectable_recipes, options)
        return build_json_response(
            [
                {
                    "key": key,
                    "accept": accept,
                    "problem": error,
                    "in_force": path.resolve() == options.recipe_path.resolve(),
                }
                for key, (path, accept, error) in choices.items()
            ]
        )

    async def _post_command(self, request: WebRequest) -> Response:
        fields = await read_json_body(request)
        value = fields.get("value")
        if fields.get("action") not in CONSOLE_ACTIONS:
            raise HTTPException(400, f"The actions are: {', '.join(sorted(CONSOLE_ACTIONS))}.")
        action = MachineAction(fields["action"])
        # A queued command would be executed later, when nobody expects it.
        if self._is_unresponsive and action not in _ALWAYS_FORWARDED_ACTIONS:
            raise HTTPException(409, "The machine is not answering, so the command was not sent.")
        if action is MachineAction.LOAD_RECIPE:
            choices = await asyncio.to_thread(recipes.list_selectable_recipes, get_recipe_options(self._gateway))
            if value not in choices:
                raise HTTPException(400, "That is not one of this machine's recipes.")
            value = str(choices[value].path)
        try:
            machine_request = MachineRequest.parse_wire(action.value, value, request.state.requester)
        except InputError as error:
            return build_error_response(409, str(error))
        reply = await self._gateway.send_request(machine_request)
        return build_json_response(reply.to_json(), 200 if reply.done else 409)
