"""Checks a scan against a workspace's limits, before any file is read."""

import stat
from collections.abc import Set

from runcontrol_server.contract import limits
from runcontrol_server.contract.reports import FolderRules
from runcontrol_server.workspace import disk
from runcontrol_server.workspace.entries import is_folder, shown
from runcontrol_server.workspace.scanning import Scan


class OverLimit(Exception):
    """Its message is for the run's caller."""


def check_limits(scan: Scan, rules: FolderRules, besides: Set[bytes] = frozenset()) -> None:
    """`besides` has the suspects that are not going to be stored."""
    counted = {path: status for path, status in scan.suspects.items() if path not in besides}
    if all(
        stat.S_ISDIR(status.st_mode) and is_folder(scan.known.get(path)) for path, status in counted.items()
    ):
        return
    sizes = {path: status.st_size for path, status in counted.items() if stat.S_ISREG(status.st_mode)}
    unchanged = [scan.known[path].size for path in scan.signatures if path not in scan.suspects]
    if len(unchanged) + len(counted) > rules.most_files:
        problem = f"has over {rules.most_files} files and folders"
    elif sizes and sum(unchanged) + sum(sizes.values()) > rules.most_bytes:
        largest = shown(max(sizes, key=sizes.__getitem__))[:200]
        problem = f"holds over {rules.most_bytes // limits.MIB} MiB, with {largest!r}"
    elif scan.too_deep in counted or max(map(len, counted)) > limits.PATH:
        problem = f"has a path of over {disk.DEEPEST - 1} folders or {limits.PATH} bytes"
    else:
        return
    raise OverLimit(f"The session's workspace {problem}. Its last snapshot stands")
