"""Starts a watchdog and, as its child, a template. Every process that an agent starts descends from both."""

import os
import signal
import socket
import sys

from runcontrol_server.system import garbage, processes


def main() -> None:
    garbage.expect_imports()
    to_watchdog, to_template, for_recipe = (socket.socket(fileno=int(number)) for number in sys.argv[1:4])
    for connection in to_watchdog, to_template, for_recipe:
        connection.set_inheritable(False)
    # An init system that signals every process means the server, which drains its runs first.
    # SIG_IGN would pass to the programs that agents run, and a handler does not.
    signal.signal(signal.SIGTERM, lambda *_: None)
    processes.adopt_orphans()
    if template_pid := os.fork():
        to_template.close()
        for_recipe.close()
        from runcontrol_server.worker.template import watchdog

        watchdog.watch(to_watchdog, template_pid, run_memory=int(sys.argv[4]))
    else:
        to_watchdog.close()
        from runcontrol_server.worker.template import forking

        forking.serve(to_template, for_recipe)


if __name__ == "__main__":
    main()
