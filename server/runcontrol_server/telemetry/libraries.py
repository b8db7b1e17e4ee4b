"""Tells installed libraries from the agent's own code."""

import site
import sysconfig

_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def is_library(filename: str) -> bool:
    return filename.startswith(_FOLDERS)
