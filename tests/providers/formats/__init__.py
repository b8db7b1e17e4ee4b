"""One module for each wire format, written from the source of the provider's client."""

from tests.providers.formats.anthropic import Anthropic
from tests.providers.formats.chat import Chat
from tests.providers.formats.gemini import Gemini
from tests.providers.formats.interactions import Interactions
from tests.providers.formats.responses import Responses

FORMATS = [Anthropic, Chat, Gemini, Interactions, Responses]
