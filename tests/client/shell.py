"""An agent that runs its input as a shell script, in the session's folder."""

import subprocess


def shell(run):
    subprocess.run(["sh", "-ec", run.input.text], check=True)
