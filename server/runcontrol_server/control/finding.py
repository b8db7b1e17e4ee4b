"""The operations that tell callers what there is to act on, and what they may do."""

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import invalid
from runcontrol_server.control.browsing import FileBrowser
from runcontrol_server.control.caller import Caller
from runcontrol_server.control.catalog import check_filter
from runcontrol_server.ledger import lists
from runcontrol_server.ledger.search.query import Search
from runcontrol_server.rules import fields


class Finder(FileBrowser):
    async def search_sessions(
        self, request: api.SearchSessionsRequest, caller: Caller
    ) -> api.SearchSessionsResponse:
        check_filter(request, caller)
        fields.size("query", request.query, limits.QUERY)
        if not request.query.strip():
            raise invalid("query", "is required")
        return await Search(self._ledger, self._replica.indexer, caller.tenant, request).page()

    async def list_inbox(self, request: api.ListInboxRequest, caller: Caller) -> api.ListInboxResponse:
        check_filter(request, caller)
        return await lists.inbox(self._ledger, caller.tenant, request)

    async def get_caller(self, request: api.GetCallerRequest, caller: Caller) -> api.GetCallerResponse:
        return api.GetCallerResponse(
            name=caller.name,
            tenant=caller.tenant,
            user_id=caller.user_id,
            read_only=caller.read_only,
            user_settings=sorted(self._replica.policy.user_settings) if caller.user_id else [],
            user_history=bool(caller.user_id) and self._replica.policy.user_history,
        )
