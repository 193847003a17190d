"""WAMP Cloud. A log is a Session, and its address the Session's id."""

from followd.sources.wamp.source import Wamp

__all__ = ["Wamp"]
