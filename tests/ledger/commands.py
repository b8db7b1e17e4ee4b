from click.testing import CliRunner

from runcontrol_server.commands.ledger import ledger


def ledger_command(*arguments):
    """`runcontrol ledger`, in this process."""
    return CliRunner().invoke(ledger, [str(argument) for argument in arguments], catch_exceptions=False)


def succeeds(*arguments):
    result = ledger_command(*arguments)
    assert result.exit_code == 0, result.output
    return result.output


def fails(*arguments):
    result = ledger_command(*arguments)
    assert result.exit_code != 0, result.output
    return result.output
