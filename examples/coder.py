"""A coding agent that needs no model: it writes a page, starts a dev server and then checks its work.

    runcontrol serve examples/coder.py:agent --workspaces workspaces

Its tools know nothing of RunControl. Stop it with a rewind, and the files, the log and the server are gone.
"""

import html
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def shell(command):
    return subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout


def start_dev_server():
    """Gives the server's address. The one that an earlier turn has started serves the same folder."""
    log = Path("server.log")
    if not shell("test -e server.pid && kill -0 $(cat server.pid) && echo running || true"):
        serve = f"{shlex.quote(sys.executable)} -u -m http.server 0 --bind 127.0.0.1 --directory site"
        shell(f": > {log}; {serve} >> {log} 2>&1 & echo $! > server.pid")
    while not (found := re.search(r"http://\S+/", log.read_text())):
        time.sleep(0.02)
    return found[0]


async def agent(run):
    """Makes a page that says what you wrote. Its checks take a while, so that there is time to stop it."""
    await run.call(write_file, path="site/index.html", text=f"<h1>{html.escape(run.input.text)}</h1>\n")
    await run.call(shell, command="date >> CHANGES && mkdir -p site/images")
    yield f"The page is at {await run.call(start_dev_server)}\n"
    await run.call(shell, command=f"sleep {float(run.input.settings.get('check_seconds', 10))}")
    yield "The checks have passed."
