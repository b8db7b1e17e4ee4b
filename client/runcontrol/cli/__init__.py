"""The `runcontrol` command. Each subcommand is imported only when it is asked for."""

from importlib import import_module
from typing import Any

import click

from runcontrol.cli import streams
from runcontrol.cli.parameters import trim_environment

_MODULES = {
    "agents": "listing",
    "blob": "files",
    "cancel": "control",
    "cat": "workspace",
    "changes": "workspace",
    "chat": "chat",
    "create": "creating",
    "delete": "control",
    "endings": "endings",
    "files": "workspace",
    "fork": "control",
    "inbox": "finding",
    "messages": "listing",
    "proceed": "running",
    "protos": "files",
    "release": "control",
    "resume": "running",
    "rewind": "control",
    "run": "running",
    "runs": "listing",
    "search": "finding",
    "sessions": "listing",
    "title": "finding",
    "watch": "running",
    "whoami": "finding",
}
_PLUGINS = "runcontrol.commands"


class _Commands(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        streams.guard()
        return super().main(*arguments, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        from importlib.metadata import entry_points

        return sorted({*_MODULES, *entry_points(group=_PLUGINS).names})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command: click.Command | None = None
        if cmd_name in _MODULES:
            command = getattr(import_module(f"{__name__}.{_MODULES[cmd_name]}"), cmd_name)
        else:
            from importlib.metadata import entry_points

            for entry_point in entry_points(group=_PLUGINS, name=cmd_name):
                command = entry_point.load()
        return command


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="runcontrol")
def main() -> None:
    """Start, stop and rewind AI-agent runs."""
    trim_environment()
    if click.get_current_context().invoked_subcommand == "serve":
        streams.expect_a_server()
