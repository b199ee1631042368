"""The API routes of the technician's page."""

from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from seedline.calibration import procedures
from seedline.calibration.profile_editor import get_calibration_directory
from seedline.calibration.technician import CalibrationStep, StepResult
from seedline.edge.gateway.actions import MachineAction
from seedline.edge.gateway.process import GatewayClient
from seedline.tools.console.messages import LiveTaskMessage, TaskMessage, TaskTranscript
from seedline.tools.console.web.image_encoding import encode_figure_url
from seedline.tools.console.web.json_http import build_json_response
from seedline.tools.console.web.keepalive import KeepaliveSender
from seedline.tools.console.web.security import REPORT_POLICY

_MAX_LISTED_REPORTS = 5


class ServiceApi:
    """Routes for service tasks, service reports and the scale target.

    Starlette runs the synchronous ones in threads.
    """

    def __init__(self, profile_path: Path, gateway: GatewayClient) -> None:
        self._profile_path = profile_path
        self._gateway = gateway
        self._task_keepalive = KeepaliveSender(gateway, MachineAction.KEEP_TASK_ALIVE)
        self.routes = [
            Route("/api/service/steps", self._list_steps),
            Route("/api/service/task", self._get_task),
            Route("/api/service/reports", self._list_reports),
            Route("/api/service/reports/{name}", self._get_report),
            Route("/api/service/target.pdf", self._get_target_pdf),
        ]

    async def _list_steps(self, _: Request) -> Response:
        return build_json_response(
            [{"name": step.name, "title": step.title, "purpose": step.purpose} for step in procedures.STEPS]
        )

    async def _get_task(self, request: Request) -> Response:
        """Return the part of the transcript that the page lacks, so that no figure is sent twice.

        The query parameters `key`, `entries` and `live` identify what the page has already received.
        """
        transcript: TaskTranscript | None = self._gateway.latest_messages.get(TaskTranscript.TOPIC)
        if not transcript:
            return build_json_response(None)
        if not transcript.result:
            self._task_keepalive.send_keepalive()
        received = request.query_params if request.query_params.get("key") == transcript.key else {}
        first_index = next(
            (count for count in range(len(transcript.entries) + 1) if str(count) == received.get("entries")), 0
        )
        content: dict[str, object] = {
            "key": transcript.key,
            "title": transcript.title,
            "first": first_index,
            "entries": [_serialize_entry(entry) for entry in transcript.entries[first_index:]],
            "question": transcript.question and transcript.question.to_json(),
            "ending": transcript.result and transcript.result.to_json(),
        }
        live_message: LiveTaskMessage | None = self._gateway.latest_messages.get(LiveTaskMessage.TOPIC)
        if live_message and str(live_message.number) != received.get("live"):
            content["live"] = {
                "number": live_message.number,
                "note": live_message.message and _serialize_entry(live_message.message),
            }
        return build_json_response(content)

    def _list_reports(self, _: Request) -> Response:
        return build_json_response(sorted(self._find_saved_reports(), reverse=True)[:_MAX_LISTED_REPORTS])

    def _get_report(self, request: Request) -> Response:
        if not (path := self._find_saved_reports().get(request.path_params["name"])):
            raise HTTPException(404, "There is no such service report. A calibration or a check makes one.")
        return Response(path.read_bytes(), media_type="text/html", headers={"content-security-policy": REPORT_POLICY})

    def _find_saved_reports(self) -> dict[str, Path]:
        return {
            path.name: path for path in (get_calibration_directory(self._profile_path) / "reports").glob("[0-9]*.html")
        }

    def _get_target_pdf(self, _: Request) -> Response:
        pdf = procedures.render_target_pdf(self._profile_path)
        return Response(pdf, media_type="application/pdf", headers={"content-disposition": "attachment"})


def _serialize_entry(entry: CalibrationStep | TaskMessage | StepResult) -> dict[str, object]:
    if isinstance(entry, CalibrationStep):
        return {"kind": "step", "title": entry.title, "purpose": entry.purpose}
    if isinstance(entry, TaskMessage):
        return {
            "kind": "note",
            "text": entry.text,
            "figures": [encode_figure_url(entry.figure)] if entry.figure else [],
        }
    checks = [check.to_json() for check in entry.checks]
    return {
        "kind": "result",
        "passed": entry.passed,
        "checks": checks,
        "figures": [*map(encode_figure_url, entry.figures)],
    }
