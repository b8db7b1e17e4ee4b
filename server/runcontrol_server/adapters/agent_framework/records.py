"""The run's document, which takes one record for all the updates that are made together."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from runcontrol_server.agent import Document, Run


class Records(Document):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._is_grouping = False

    def update(self, **members: Any) -> None:
        if self._is_grouping:
            self.value = {**self.value, **members}
        else:
            super().update(**members)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Like `run.together`, but a block that raises leaves the document as it was. It must not await."""
        if self._is_grouping:
            yield
            return
        before = self.value
        with self.run.together():
            self._is_grouping = True
            try:
                yield
            finally:
                after, self.value, self._is_grouping = self.value, before, False
            self.update(**after)
