"""Fixed limits. The sizes are chosen so that every response fits a stock client's 4 MiB."""

KIB = 1024
MIB = 1024 * KIB

REQUEST = 32 * MIB
# JSON carries files in base64, which is a third larger.
HTTP_REQUEST = 48 * MIB
# In one AG-UI request: messages, parts, calls and other entries; and user messages that are yet to run.
AGUI_ITEMS = 100_000
AGUI_NEW_MESSAGES = 16
# The commas and opening brackets of its body.
AGUI_MARKS = 2_000_000
# The files that one AG-UI snapshot carries inline.
AGUI_INLINE_FILES = 8 * MIB
# What a Connect request in JSON holds outside its strings.
JSON_STRUCTURE = 128 * KIB
# One event or message: a user's input without its files, an agent's message, a tool call.
EVENT = 3 * MIB
STATE = 3 * MIB
INLINE_RESULT = MIB
OUTPUT = MIB
SECRETS = MIB
SETTINGS = 256 * KIB
# All the interrupts of one run.
INTERRUPTS = 448 * KIB
BLOB = 128 * MIB
# All that one run reports, blobs and private records included.
RUN_OUTPUT = 1024 * MIB
# A page of a list or a response of a stream takes no more items once it is this large.
PAGE = 768 * KIB

ID = 256
STATE_KEY = KIB
STATE_KEYS = 10_000
MEDIA_TYPE = 128
REASON = 4 * KIB
LABELS = 32
FILES = 256
ARTIFACTS = 1000
CLIENT_TOOLS = 256
JSON_DEPTH = 128
PAGE_SIZE = 1000
DEFAULT_PAGE_SIZE = 100
GRACE_SECONDS = 3600
TIMEOUT_SECONDS = 30 * 24 * 3600
