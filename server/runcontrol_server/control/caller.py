"""Who is calling."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from runcontrol_server.contract import jsontext
from runcontrol_server.contract.errors import Refused
from runcontrol_server.control.call import Call
from runcontrol_server.stored.v1 import stored_pb2 as stored


@dataclass(frozen=True, slots=True)
class Caller:
    """The defaults are those of the anonymous caller of a server without authentication."""

    call: Call
    name: str = ""
    tenant: str = ""
    # Set for a caller that may reach only this end user's sessions.
    user_id: str = ""
    read_only: bool = False
    # The call's deadline on the monotonic clock, and its W3C trace context.
    deadline: float | None = None
    trace: Mapping[str, str] = field(default_factory=dict)

    def must_write(self) -> None:
        if self.read_only:
            raise Refused("PERMISSION_DENIED", "The caller is read-only")

    def user(self, asked: str) -> str:
        """The end user that a request is for."""
        if self.user_id and asked not in ("", self.user_id):
            raise Refused("PERMISSION_DENIED", "The caller is tied to another user", field="user_id")
        return self.user_id or asked

    def must_own(self, field: str, state_json: str) -> None:
        """`app:` state reaches the runs of every user, so one user cannot set it."""
        if self.user_id and any(key.startswith("app:") for key in jsontext.split(state_json)):
            raise Refused(
                "PERMISSION_DENIED", "A caller that is tied to a user cannot set app: state", field=field
            )

    def must_keep_to(self, allowed: Container[str], settings_json: str) -> None:
        """Agents trust their settings, so an end user may give only those that the operator allows."""
        for key in jsontext.split(settings_json) if self.user_id else ():
            if key not in allowed:
                raise Refused(
                    "PERMISSION_DENIED",
                    f"A caller that is tied to a user cannot give the setting {key!r}, "
                    "unless the server lists it with --user-setting",
                    field="input.settings_json",
                )

    def command(self, session_id: str) -> stored.Command:
        self.must_write()
        return stored.Command(
            tenant=self.tenant,
            session_id=session_id,
            user_id=self.user_id,
            requested_by=self.name,
            trace=self.trace,
        )
