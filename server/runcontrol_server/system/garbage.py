"""The garbage collector's settings, for the server and its workers."""

import gc


def expect_imports() -> None:
    """Call it as start-up begins. Imports make many objects and little garbage."""
    gc.set_threshold(50_000)


def settle() -> None:
    """Call it when start-up is over.

    What exists by then is never collected, which also keeps it shared between forks. The stock threshold
    would start several collections in every run, nearly all of whose objects are freed by their counts.
    """
    gc.freeze()
    gc.set_threshold(10_000)
