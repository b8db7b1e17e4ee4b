"""What OpenAI's two formats share."""

from tests.providers.files import IMAGES, read_file
from tests.providers.formats.base import Exchange
from tests.providers.model import File

_CODES = {
    "wrong_key": "invalid_api_key",
    "unknown_previous": "previous_response_not_found",
    "unsupported_file": "invalid_value",
    "corrupt_file": "invalid_value",
}


class OpenAI(Exchange):
    invalid_json = "We could not parse the JSON body of your request."
    wrong_key = "Incorrect API key provided.", 401

    def error_body(self, error):
        kind, code = "invalid_request_error", _CODES.get(getattr(error, "rule", ""))
        if error.status == 429:
            kind, code = "requests", "rate_limit_exceeded"
        elif error.status >= 500:
            kind = "server_error"
        return {"error": {"message": error.message, "type": kind, "param": None, "code": code}}

    def read_options(self, functions, chosen, response_format):
        request = self.request
        request.model, request.stream = request.body["model"], bool(request.body.get("stream"))
        request.tools = {function["name"]: function.get("parameters") or {} for function in functions}
        if chosen or request.body.get("tool_choice") == "required":
            request.must_call = [chosen] if chosen else list(request.tools)
        if response_format.get("type", "text") != "text":
            request.schema = response_format.get("json_schema", response_format).get("schema", {})


def read_image(url):
    unsupported = "Invalid MIME type. Only image types are supported."
    return _read_url(
        url, IMAGES, unsupported, "The image data you provided does not represent a valid image."
    )


def read_document(url):
    unsupported = (
        "Invalid file data: expected an application/pdf MIME type, but got unsupported MIME type '{}'."
    )
    return _read_url(url, "application/pdf", unsupported, "The file is badly formatted or corrupted.")


def _read_url(url, *rules):
    if not (url or "").startswith("data:"):
        return File("", None)
    head, _, encoded = url.removeprefix("data:").partition(",")
    return read_file(head.split(";")[0], encoded, *rules)
