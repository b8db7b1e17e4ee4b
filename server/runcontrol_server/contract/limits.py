"""Fixed limits. The sizes are chosen so that every response fits a stock client's 4 MiB."""

KIB = 1024
MIB = 1024 * KIB

REQUEST = 32 * MIB
# A little more, which leaves room for the request's other fields.
MESSAGE = REQUEST + 64 * KIB
# JSON carries files in base64, which is a third larger.
HTTP_REQUEST = 48 * MIB
HTTP_HEADERS = 64 * KIB
# A large body is sent and received in pieces of this size, so that its client's pace shows.
HTTP_PIECE = 256 * KIB
# In one AG-UI request: messages, parts, calls and other entries; and user messages that are yet to run.
AGUI_ITEMS = 100_000
AGUI_NEW_MESSAGES = 16
# The commas and opening brackets of its body.
AGUI_MARKS = 2_000_000
# The messages of a thread that is compared with a client's copy, or restated.
AGUI_CONVERSATION = 32 * MIB
# The files that one AG-UI snapshot carries inline.
AGUI_INLINE_FILES = 8 * MIB
# The commas and opening brackets of a body in ADK's REST API.
ADK_MARKS = 500_000
# How long a change to state, artifacts or memory by that API waits for the session's run to end.
ADK_IDLE_WAIT_SECONDS = 30
# What a Connect request in JSON holds outside its strings.
JSON_STRUCTURE = 128 * KIB
# One event or message: a user's input without its files, an agent's message, a tool call.
EVENT = 3 * MIB
STATE = 3 * MIB
INLINE_RESULT = MIB
OUTPUT = MIB
SECRETS = MIB
SETTINGS = 256 * KIB
# What a request in a framework's own API has besides its input.
NATIVE = 256 * KIB
ARTIFACT_METADATA = 64 * KIB
# All the interrupts of one run.
INTERRUPTS = 448 * KIB
BLOB = 128 * MIB
# All that one run reports, blobs and private records included.
RUN_OUTPUT = 1024 * MIB
# A page of a list or a response of a stream takes no more items once it is this large.
PAGE = 768 * KIB

# A request or response up to this size needs no room in a budget.
SMALL = 64 * KIB
ROOM_WAIT_SECONDS = 30
# Requests that wait for room, and gRPC calls that wait to be read.
WAITING_REQUESTS = 256
WAITING_READS = 1000
# While others wait for its room, a client may pause this long, and must move this many bytes a second.
CLIENT_PAUSE_SECONDS = 2
CLIENT_RATE = 256 * KIB
# From one address: at once, and from then on.
FAILED_SIGN_INS = 200
FAILED_SIGN_INS_A_SECOND = 5

# In a live call: one frame, and what waits for the agent besides media.
LIVE_FRAME = MIB
LIVE_WAITING_FRAMES = 256
LIVE_WAITING_TEXT = 4 * MIB
# From its caller. So many seconds' worth may come at once.
LIVE_FRAMES_A_SECOND = 500
LIVE_BYTES_A_SECOND = 2 * MIB
LIVE_BURST_SECONDS = 10

ID = 256
STATE_KEY = KIB
STATE_KEYS = 10_000
MEDIA_TYPE = 128
REASON = 4 * KIB
# In characters.
TITLE = 200
QUERY = KIB
# The distinct words that one session is found by. PostgreSQL's tsvector holds less than 1 MiB.
SEARCH_WORDS = 768 * KIB
LABELS = 32
FILES = 256
ARTIFACTS = 1000
# The messages, calls and files that a session is created with.
HISTORY = 50_000
CALLS_IN_A_MESSAGE = 1000
CLIENT_TOOLS = 256
UNDO_ACTIONS = 1000
# Of a file in a workspace.
PATH = 4 * KIB
JSON_DEPTH = 128
PAGE_SIZE = 1000
DEFAULT_PAGE_SIZE = 100
GRACE_SECONDS = 3600
TIMEOUT_SECONDS = 30 * 24 * 3600
