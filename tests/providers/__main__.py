"""Runs the stand-in as a process of its own, and prints its URL.

It answers a user's message with a call of the first tool, and the result with text. The message "70" asks
for 70 chunks of it, and "70 after 20 calls" for more calls first. `GET /held` counts the streams that are
held open, and `POST /release` lets them go on. Refusals go to standard error.
"""

import argparse
import re
import resource
import signal

from tests.providers import Hold, Pause, Say, StandIn, improvise
from tests.providers.reply import Connection


class Standalone(StandIn):
    def __init__(self, options):
        self._options, self._hold = options, Hold()
        super().__init__(self._reply, options.port)

    def _reply(self, request):
        options = self._options
        asked = re.fullmatch(r"(\d+)(?: after (\d+) calls)?", request.text)
        chunks, calls = map(int, asked.groups("1")) if asked else (options.chunks, 1)
        first, *rest = improvise(request, chunks, calls)
        if options.pause:
            rest = [step for piece in rest for step in (Pause(options.pause), piece)]
        holds = isinstance(first, Say) and options.hold is not None and options.hold in request.text
        return [first, self._hold, *rest] if holds else [first, *rest]

    async def serve(self, scope, receive, send):
        if scope["path"] not in ("/held", "/release"):
            await super().serve(scope, receive, send)
            return
        count = len(self._hold.waiters)
        if scope["path"] == "/release":
            self._hold.release()
            self._hold = Hold()
        await Connection(receive, send).send_json(200, count)


def main():
    parser = argparse.ArgumentParser("python -m tests.providers", description=__doc__)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--chunks", type=int, default=4, help="how many chunks an answer has")
    parser.add_argument("--pause", type=float, default=0, help="the seconds between two chunks")
    parser.add_argument(
        "--hold",
        metavar="TEXT",
        help="hold an answer after its first chunk if the user's message has this text",
    )
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 1 << 16), most_files))
    print(Standalone(options).url, flush=True)
    signal.pause()


main()
