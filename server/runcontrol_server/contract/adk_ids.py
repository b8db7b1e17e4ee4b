"""The names of ADK's sessions. ADK's id is unique only within an app and a user, and ours is unique alone."""


def _encode(part: str) -> str:
    return part.replace("%", "%25").replace("/", "%2F")


def session_id(app: str, user: str, adk_id: str) -> str:
    """Our id for ADK's session: APP/USER/ID, with `%` and `/` percent-encoded inside each part."""
    return f"{_encode(app)}/{_encode(user)}/{_encode(adk_id)}"


def adk_id(app: str, user: str, own_id: str) -> str:
    """ADK's id for a session of this agent and user. An id that `session_id` did not make stays as it is."""
    last = own_id.rpartition("/")[2].replace("%2F", "/").replace("%25", "%")
    return last if last and session_id(app, user, last) == own_id else own_id


def app_of_another_users(name: str, user: str) -> str:
    """The APP of a name that has the form APP/USER/ID with another user than this one, or else empty."""
    parts = name.split("/")
    return parts[0] if len(parts) == 3 and parts[1] != _encode(user) else ""
