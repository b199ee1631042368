"""The entry point that starts the console in the gateway process."""

from seedline.edge.gateway.process import GatewayClient
from seedline.tools.console.listener import ConsoleListener


async def serve_console(listener: ConsoleListener, gateway: GatewayClient) -> object:
    """Start the web server on the socket of `listener`, and return its task."""
    from seedline.tools.console.web.server import start_web_server  # so that the sorter process does not load Starlette

    return start_web_server(listener, gateway)
