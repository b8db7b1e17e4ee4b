"""All that the HTTP server serves."""

from starlette.routing import BaseRoute, Route

from runcontrol_server.contract.settings import Settings
from runcontrol_server.control.service import Service
from runcontrol_server.edges.adk.endpoint import adk_routes
from runcontrol_server.edges.agui.endpoint import AgUiEndpoint
from runcontrol_server.edges.connect.endpoint import connect_route
from runcontrol_server.edges.console.diffs import DiffEndpoint
from runcontrol_server.edges.console.pages import console_routes


def public_routes() -> list[BaseRoute]:
    """Served without credentials, which a browser cannot send when it opens a page. Static files only.

    These are tried first, so none may be mounted at "/".
    """
    return console_routes()


def routes(service: Service, settings: Settings) -> list[BaseRoute]:
    """Served to authenticated callers. `caller_of(scope)` gives the caller."""
    agui = AgUiEndpoint(service, settings.user_setting)
    diff = Route("/diff", DiffEndpoint(service).answer, methods=["POST"])
    return [
        Route("/agui/{agent}", agui, methods=["POST"]),
        diff,
        *adk_routes(service, settings),
        connect_route(service),
    ]
