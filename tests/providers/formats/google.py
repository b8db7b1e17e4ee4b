"""What Gemini's two formats share."""

import base64
import re
from itertools import groupby

from tests.providers import files
from tests.providers.formats.base import Exchange
from tests.providers.model import Call, Refusal, Say, Think

SIGNATURE = base64.b64encode(b"the stand-in's thought signature").decode()

# Google documents these two for calls that no model made. Clients send them encoded or as they are.
_WAIVERS = ["skip_thought_signature_validator", "context_engineering_is_the_way_to_go"]
_ACCEPTED = {
    text.rstrip("=")
    for text in [SIGNATURE, *_WAIVERS, *(base64.b64encode(waiver.encode()).decode() for waiver in _WAIVERS)]
}
_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}
_MEDIA_TYPES = (
    "image/png",
    "image/jpeg",
    "image/webp",
    "image/hei",
    "audio/",
    "video/",
    "text/",
    "application/pdf",
)


class Google(Exchange):
    call_without_result = (
        "Please ensure that the number of function response parts is equal to the number of function call "
        "parts of the function call turn."
    )
    result_without_call = (
        "Please ensure that function response turn comes immediately after a function call turn."
    )
    invalid_json = "Invalid JSON payload received."
    wrong_key = "API key not valid. Please pass a valid API key.", 400

    def key(self):
        in_query = re.search(r"[?&]key=([^&]*)", self.request.path)
        return in_query[1] if in_query else self.request.headers.get("x-goog-api-key")

    def error_body(self, error):
        body = {
            "code": error.status,
            "message": error.message,
            "status": _STATUSES.get(error.status, "INTERNAL"),
        }
        if getattr(error, "rule", "") == "wrong_key":
            body["details"] = [
                {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": "API_KEY_INVALID"}
            ]
        return {"error": body}

    @property
    def before_gemini_3(self):
        return bool(re.match(r"gemini-[12]\b", self.request.model))

    def check_signatures(self):
        """In the current turn, each step's first call, or a thought before it, has a signature."""
        for entry in self.request.entries:
            if (
                isinstance(entry, Call | Think)
                and entry.signature
                and entry.signature.rstrip("=") not in _ACCEPTED
            ):
                raise Refusal("wrong_signature", "Corrupted thought signature.")
        if self.before_gemini_3:
            return
        for _, step in groupby(self.request.turn, lambda entry: isinstance(entry, Say | Think | Call)):
            signed = False
            for entry in step:
                signed = signed or (isinstance(entry, self.signed_entry) and bool(entry.signature))
                if isinstance(entry, Call) and not signed:
                    message = "Function call is missing a thought_signature in functionCall parts: `{}`."
                    raise Refusal("missing_signature", message.format(entry.name))


def read_file(media_type, encoded):
    unsupported, corrupt = "Unsupported MIME type: {}", "Unable to process input image or document."
    return files.read_file(media_type, encoded, _MEDIA_TYPES, unsupported, corrupt)
