"""Reads what a client sends to the Gemini Live API, and refuses what the API refuses."""

import base64
import json
import re
from dataclasses import dataclass

from tests.providers.formats.gemini import _camel
from tests.providers.model import Call, File, Refusal, Result, Say, Think, User

LIVE_MODEL = "gemini-3.1-flash-live-preview"
# It sends the user's transcript in pieces, and ends its turn when it calls a tool.
OLDER_LIVE_MODEL = "gemini-live-2.5-flash-native-audio"

# The close codes of the API's refusals.
INVALID, POLICY = 1007, 1008

_SETUP = {
    *("model", "generationConfig", "systemInstruction", "tools", "sessionResumption", "realtimeInputConfig"),
    *("contextWindowCompression", "inputAudioTranscription", "outputAudioTranscription", "proactivity"),
    *("historyConfig", "avatarConfig", "safetySettings", "labels"),
}
_REALTIME = {"mediaChunks", "audio", "video", "text", "audioStreamEnd", "activityStart", "activityEnd"}


@dataclass
class Media:
    """A frame of realtime audio or video."""

    media_type: str
    data: bytes


@dataclass
class Signal:
    """The name is "activityStart", "activityEnd" or "audioStreamEnd"."""

    name: str


@dataclass
class Turns:
    """Client content, or realtime text. The model is expected to answer if it is `complete`."""

    entries: list
    complete: bool = True


@dataclass
class Instruction:
    """A context update has replaced the system instruction."""

    text: str


def _invalid(rule, message="Request contains an invalid argument."):
    return Refusal(rule, message, INVALID)


def _fields(value, known):
    fields = _camel(value)
    if unknown := fields.keys() - known:
        raise _invalid("malformed", f'Invalid JSON payload received. Unknown name "{min(unknown)}"')
    return fields


def _blob(blob):
    blob = _fields(blob, {"data", "mimeType"})
    return blob.get("mimeType", ""), base64.urlsafe_b64decode(blob.get("data", ""))


def _text(content):
    return "".join(part.get("text", "") for part in (content or {}).get("parts", []))


def _message(text):
    try:
        ((kind, body),) = _camel(json.loads(text)).items()
    except ValueError:
        raise _invalid("malformed", "Invalid JSON payload received.") from None
    return kind, body


class Reader:
    """One connection's side of the protocol. It is made from the first message, which is the setup."""

    def __init__(self, text):
        kind, body = _message(text)
        if kind != "setup":
            raise _invalid("no_setup", "The first message must be the setup.")
        setup = self.setup = _fields(body, _SETUP)
        self.model = setup["model"].removeprefix("models/")
        if not re.search("live|native-audio", self.model):
            message = f"models/{self.model} is not found, or is not supported for bidiGenerateContent."
            raise Refusal("unknown_model", message, POLICY)
        self.is_gemini_2 = bool(re.match(r"gemini-(live-)?2", self.model))
        self.generation = _camel(setup.get("generationConfig"))
        self.modalities = self.generation.get("responseModalities", [])
        if len(self.modalities) > 1:
            raise _invalid("modalities", "Only one response modality is supported per session.")
        self.system = _text(setup.get("systemInstruction"))
        declared = (_camel(tool).get("functionDeclarations", []) for tool in setup.get("tools", []))
        self.tools = [function["name"] for functions in declared for function in functions]
        self.handle = setup.get("sessionResumption", {}).get("handle")
        detection = _camel(setup.get("realtimeInputConfig")).get("automaticActivityDetection", {})
        self.manual = bool(detection.get("disabled"))
        # The ids of the calls that the model has made in this session.
        self.calls = set()
        self._speaking = False

    def read(self, text):
        """Gives what the message holds, as a list."""
        kind, body = _message(text)
        if kind == "realtimeInput":
            return [
                item for field in _fields(body, _REALTIME).items() for item in self._realtime_input(*field)
            ]
        if kind == "clientContent":
            content = _fields(body, {"turns", "turnComplete"})
            entries = [entry for turn in content.get("turns", []) for entry in self._turn(turn)]
            return [Turns(entries, content.get("turnComplete", False))]
        if kind == "toolResponse":
            return list(map(self._result, _fields(body, {"functionResponses"})["functionResponses"]))
        if kind == "contextUpdate" and not self.is_gemini_2:
            return [Instruction(_text(_camel(body).get("systemInstruction")))]
        raise _invalid("malformed", f'Invalid JSON payload received. Unknown name "{kind}"')

    def _realtime_input(self, name, value):
        if name == "text":
            return [Turns([User(value)])]
        if name == "mediaChunks" and not self.is_gemini_2:
            raise _invalid("media_chunks", "realtime_input.media_chunks is deprecated. Use audio or video.")
        if name in ("mediaChunks", "audio", "video"):
            return [self._media(name, blob) for blob in (value if name == "mediaChunks" else [value])]
        if self.manual == (name == "audioStreamEnd"):
            raise _invalid("activity", f"{name} does not fit the setting of automatic activity detection.")
        if name == "activityEnd" and not self._speaking:
            raise _invalid("activity", "Precondition check failed.")
        self._speaking = name == "activityStart"
        return [Signal(name)]

    def _media(self, field, blob):
        media_type, data = _blob(blob)
        is_audio = re.fullmatch(r"audio/pcm(; ?rate=\d+)?", media_type) and field != "video"
        is_image = media_type in ("image/jpeg", "image/png", "image/webp") and field != "audio"
        if not (is_audio or is_image):
            raise _invalid("media_type", f"Unsupported MIME type: {media_type}")
        return Media(media_type, data)

    def _turn(self, turn):
        if turn.get("role") not in ("user", "model") or not turn.get("parts"):
            raise _invalid("empty_message")
        for part in map(_camel, turn["parts"]):
            if call := part.get("functionCall"):
                yield Call(call["name"], call.get("args") or {}, call.get("id", ""))
            elif response := part.get("functionResponse"):
                yield Result(response.get("id", ""), response.get("response"))
            elif blob := part.get("inlineData"):
                file = File(*_blob(blob))
                if file.media_type.startswith("audio/"):
                    raise _invalid("audio_in_content")
                yield file
            elif part.get("text"):
                kind = Think if part.get("thought") else Say if turn["role"] == "model" else User
                yield kind(part["text"])
            elif not part:
                raise _invalid("empty_message")

    def _result(self, response):
        if response.get("id") not in self.calls:
            raise _invalid("result_without_call")
        return Result(response["id"], response.get("response"))
