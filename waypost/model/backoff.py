"""How long to wait between tries."""

import random

_DOUBLE_UP_TO = 2.0


class Backoff:
    """Waits that double up to 2 seconds, and then stay at a tenth of the time spent waiting.

    Each is cut by up to half at random (jitter), so that those who failed together do not retry
    together.
    """

    def __init__(self, first: float = 0.05, longest: float = 10.0) -> None:
        self._first, self.longest = first, longest
        self.reset()

    def reset(self) -> None:
        """For after a success."""
        self._last = self._waited = 0.0

    def next(self) -> float:
        """The seconds to wait before the next try."""
        doubled = min(2 * self._last, _DOUBLE_UP_TO)
        self._last = min(max(self._first, doubled, self._waited / 10), self.longest)
        self._waited += self._last
        return self._last * random.uniform(0.5, 1)
