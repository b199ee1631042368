"""The API routes that read the records. Queries run in a worker thread, so that they do not block the other servers."""

import asyncio
import contextlib
import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from seedline.edge.gateway.process import GatewayClient
from seedline.edge.reports.export import serialize_lot
from seedline.edge.settings.station import StationProfile
from seedline.models.errors import InputError
from seedline.tools.console.recipes import compute_expected_purity
from seedline.tools.console.web.json_http import build_json_response
from seedline.tools.console.web.operator_api import get_recipe_options
from seedline.tools.console.web.security import REPORT_POLICY
from seedline.tools.reports.lot_report import (
    LotReport,
    build_lot_report,
    list_lots,
    load_report_profile,
    read_feed_purity,
)

T = TypeVar("T")
_REPORT_FORMATS: dict[str, tuple[str, Callable[[LotReport], str]]] = {
    "html": ("text/html", LotReport.to_html),
    "csv": ("text/csv", LotReport.to_csv),
    "json": ("application/json", lambda report: json.dumps(report.to_json(), indent=1)),
}
_ASSUMED_PURITY = 0.95
_MIN_SEED_COUNT = 200  # below this, the estimate is no better than the assumed purity


class ReportApi:
    """Routes for the list of lots, lot reports and the sensitivity estimates."""

    def __init__(self, profile_path: Path, gateway: GatewayClient) -> None:
        self._profile_path = profile_path
        self._gateway = gateway
        self._executor = ThreadPoolExecutor(1, "reports")  # one worker, so that readers cannot use every core
        self.routes = [
            Route("/api/lots", self._list_lots),
            Route("/api/report.{form}", self._get_report),
            Route("/api/sensitivity", self._get_sensitivity),
        ]

    async def _query_records(self, query: Callable[[StationProfile], T]) -> T:
        return await asyncio.wrap_future(self._executor.submit(lambda: query(load_report_profile(self._profile_path))))

    async def _list_lots(self, request: Request) -> Response:
        """List the lots, the latest first. The query parameter `last` limits their number."""
        max_count = request.query_params.get("last", "")
        if not re.fullmatch("[0-9]{0,9}", max_count):
            raise HTTPException(400, "`last` is a number of lots.")
        lots = await self._query_records(lambda profile: list_lots(profile, int(max_count) if max_count else None))
        return build_json_response([serialize_lot(lot) for lot in lots])

    async def _get_report(self, request: Request) -> Response:
        if (report_format := request.path_params["form"]) not in _REPORT_FORMATS:
            raise HTTPException(404, f"The report formats are {', '.join(_REPORT_FORMATS)}.")
        media_type, render = _REPORT_FORMATS[report_format]
        disposition = "inline" if report_format == "html" else "attachment"

        def render_report(profile: StationProfile) -> Response:
            report = build_lot_report(profile, request.query_params.get("lot"))
            headers = {
                "content-disposition": f'{disposition}; filename="{report.file_stem}.{report_format}"',
                "content-security-policy": REPORT_POLICY,
            }
            return Response(render(report).encode(errors="replace"), media_type=media_type, headers=headers)

        return await self._query_records(render_report)

    async def _get_sensitivity(self, _: Request) -> Response:
        options = get_recipe_options(self._gateway)
        status = self._gateway.status
        estimate = None
        if status and (lot := status.lot) and sum(status.lot_seed_counts.values()) >= _MIN_SEED_COUNT:
            with contextlib.suppress(InputError):  # the slider must work even if the disk fails
                estimate = await self._query_records(lambda profile: read_feed_purity(profile, lot))
        purity_in = estimate.estimate if estimate else _ASSUMED_PURITY
        presets = [
            preset.to_json() | {"purity": compute_expected_purity(preset, purity_in)} for preset in options.presets
        ]
        content = {"good_loss": options.good_loss, "purity_in": purity_in, "assumed": not estimate, "settings": presets}
        return build_json_response(content)
