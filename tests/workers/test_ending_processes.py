"""What is sent to processes whose tree changes while it is walked."""

import asyncio
import subprocess
import time

from runcontrol_server.system import processes

# The trap's own child must be left to finish.
_TRAPPING = "trap 'sleep 0.1 && exit 7; exit 1' TERM; echo ready; read line"


def test_a_process_that_the_first_walk_misses_can_still_clean_up():
    options = {"shell": True, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(_TRAPPING, **options) as seen, subprocess.Popen(_TRAPPING, **options) as missed:
        assert seen.stdout.readline() == missed.stdout.readline() == b"ready\n"
        # Start times are counted in hundredths of a second.
        time.sleep(0.02)
        walks = iter([[seen]])

        def find():
            shells = [
                processes.Process.find(each.pid)
                for each in next(walks, [seen, missed])
                if each.poll() is None
            ]
            return [process for shell in shells for process in (shell, *shell.descendants())]

        asyncio.run(processes.end(find, patience=10))
    assert (seen.returncode, missed.returncode) == (7, 7)
