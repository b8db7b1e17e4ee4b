"""Text that is fit for a prompt. One bad text in a history would have every later request refused."""

from collections.abc import Iterable

from runcontrol_server.agent import Input, encodable


def is_blank(text: str | None) -> bool:
    """Anthropic refuses a text of only white space, though its own models' replies can begin with one."""
    return not text or text.isspace()


def is_one_value(input: Input) -> bool:
    """Whether it is only a text or only data, which is all that an agent without messages can take."""
    return not input.files and (input.data is None or is_blank(input.text))


def prompt_texts(texts: Iterable[str | None]) -> list[str]:
    """Those that are not blank, each with any half of a surrogate pair replaced."""
    return [encodable(text) for text in texts if text and not is_blank(text)]
