"""One agent for each framework, on its real client and with one sync tool. The provider is a stand-in."""


def look_up(city: str) -> str:
    """Gives the weather in a city."""
    return f"It is sunny in {city}."
