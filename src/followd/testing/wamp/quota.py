"""What one credential may use: its rate limit and its share of streams."""

import math
import time

from .limits import Limits


class Quota:
    """A token bucket that starts full."""

    def __init__(self, limits: Limits) -> None:
        self.streams_held_elsewhere = 0
        self._limits = limits
        self._per_second = (limits.quota or 0) / limits.window
        self._tokens = float(limits.burst)
        self._refilled_at = time.monotonic()

    def spend(self) -> bool:
        """Take a token if there is one. That a refusal costs nothing is invented."""
        if self._limits.quota is None:
            return True
        now = time.monotonic()
        earned = (now - self._refilled_at) * self._per_second
        self._tokens = min(self._limits.burst, self._tokens + earned)
        self._refilled_at = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True

    def seconds_to_next_token(self) -> int:
        return math.ceil((1 - self._tokens % 1) / self._per_second)

    def headers(self) -> dict[str, str]:
        limits = self._limits
        if limits.quota is None:
            return {}
        policy = f"q={limits.quota};w={limits.window};wamp-burst={limits.burst}"
        # Invented: the guide shows `t=1` without saying what it counts down to.
        state = f"r={int(self._tokens)};t={self.seconds_to_next_token()}"
        return {"RateLimit-Policy": f'"wamp-cloud";{policy}', "RateLimit": f'"wamp-cloud";{state}'}
