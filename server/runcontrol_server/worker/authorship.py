"""Tells the agents' own code from that of libraries, even when the agents are installed among them."""

import sys
from types import ModuleType

import runcontrol
import runcontrol_server
from runcontrol_server.telemetry.libraries import is_library

# In an editable install these are not among the libraries.
_OURS = tuple(f"{it.__path__[0]}/" for it in (runcontrol, runcontrol_server))
_homes: list[str] = []


def claim(module: ModuleType) -> None:
    """The whole package that `module` is in counts as the agents' own."""
    parts = module.__name__.split(".")
    # A namespace package has no file, and is shared with other distributions.
    for length in range(1, len(parts) + 1):
        if file := getattr(sys.modules.get(".".join(parts[:length])), "__file__", None):
            _homes.append(file.removesuffix("__init__.py"))
            return


def is_agents(filename: str) -> bool:
    return filename.startswith(tuple(_homes)) or not (is_library(filename) or filename.startswith(_OURS))
