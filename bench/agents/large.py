"""The plain agent, with 500 MiB that it loads at import."""

from bench.agents.plain import streamer

__all__ = ["streamer"]

INDEX = [bytes([number % 256]) * 1000 for number in range(500 * 1024)]
