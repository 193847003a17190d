"""Follow WAMP Cloud and Wardrik, and run your handlers on each Event exactly once in Postgres."""

from followd.app import App
from followd.client import Client
from followd.errors import FollowdError, RetryAfter, Skip
from followd.event import Event
from followd.settings import Settings
from followd.store.interactions import Interaction

__all__ = [
    "App",
    "Client",
    "Event",
    "FollowdError",
    "Interaction",
    "RetryAfter",
    "Settings",
    "Skip",
]
