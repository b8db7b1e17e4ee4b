"""One kit for each kind of agent. The suite finds them by listing this folder, and serves each one.

To add a kind, write `<kind>.py` here, as an ordinary user of the framework would (see `pydantic_ai.py`):

1. `PROVIDERS`, a literal list of the keys of `tests.providers.MODELS` that the framework has clients for. The
   server's environment points those clients at the providers' stand-in, which plays the suite's scripts.
2. `agent`, on the client of the first provider, with every function of `tools.FREE` and what its capabilities
   need. The whole suite runs on it. For each other provider, the same agent as `on_<provider>`, on which
   only `test_providers.py` runs.
3. `CAPABILITIES`, a literal set. The suite reads it without importing the kit, and skips the rest.

   | Capability        | The kit has                                                                     |
   |-------------------|---------------------------------------------------------------------------------|
   | reasoning         | A first provider whose client streams reasoning                                 |
   | files             | An adapter that gives images to the model                                       |
   | usage             | An adapter that reports usage                                                   |
   | approvals         | The tool `tools.guarded`, which needs approval                                  |
   | edits             | Approvals whose arguments can be edited                                         |
   | client_tools      | An adapter that offers `Input.tools` to the model                               |
   | sub_agents        | A tool `helper(request)`: an agent with the same model and `tools.FREE`         |
   | structured_output | A second agent, `typed`, whose output type is `tools.Verdict`                   |
   | steps             | An adapter whose runs can go on from their last finished step                   |
   | state             | Tools `remember(key, value)` and `recall(key)`, for the keys `plan` and `extra` |
   | shared_state      | The same tools, for `user:` and `app:` keys too                                 |
   | artifacts         | Tools `save(name, text)` and `load(name)`                                       |

   `recall` and `load` return `tools.found(value)`, with None for what is absent.

Run one kind with `pytest tests/conformance -k kit_<kind>`.
"""
