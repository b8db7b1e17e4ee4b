"""An agent behaves the same through its framework's own runner as it does hosted.

Each framework has two files here, and Pydantic AI's are the pattern:

- `<framework>_agents.py` has ordinary agents on real clients, whose tools call `ran(...)`. It also has
  `drive(agent, turns, state, stream)`, an async generator that runs the turns in one session of the
  framework's own runner and yields an `Outcome` for each.
- `test_<framework>.py` names that module as `AGENTS` and its agents as `NAMES`. Each test calls
  `compare(name, turns, replies)`, once with streaming and once without.

A turn is the user's text, or a dict that answers every open interrupt, such as `{"approved": True}`. The
replies are a script for the providers' stand-in. `compare` plays them to both sides, and asserts that the
bodies of the model's requests, the tools that ran and the outcomes are equal. It gives the hosted side's
`Record`, so that a test can also show that its case did what it was meant to.

The unhosted side has a process of its own, which no adapter has patched.
"""

from tests.differential.record import Outcome, Record, ran

__all__ = ["Outcome", "Record", "ran"]
