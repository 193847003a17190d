"""A simulator of Wardrik's HTTP API. It shares no wire code with followd's client."""

from followd.testing.wardrik.envelope import new_run_id
from followd.testing.wardrik.simulator import WardrikSimulator

__all__ = ["WardrikSimulator", "new_run_id"]
