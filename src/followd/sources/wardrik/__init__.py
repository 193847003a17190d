"""Wardrik. A log is one conversation of an agent, or the audit log."""

from followd.sources.wardrik.source import Wardrik

__all__ = ["Wardrik"]
