"""Shorter waits in ingest."""

import pytest

from followd.sources.wardrik import agent_group, discovery


@pytest.fixture
def brisk(monkeypatch):
    """Wardrik is polled many times a second, and a refused log is given up at once."""
    for name in ("_AUDIT_POLL", "_AUDIT_RETRY", "_LISTING_WITHOUT_AUDIT"):
        monkeypatch.setattr(discovery, name, 0.05)
    for name in ("_POLL", "_POLL_WHEN_FAILING"):
        monkeypatch.setattr(agent_group, name, 0.2)
    monkeypatch.setattr("followd.ingest.decision.TRIES", 2)


@pytest.fixture
def brisk_tokens(monkeypatch):
    """A changed token is noticed at once."""
    monkeypatch.setattr("followd.sources.credentials._KEPT_FOR", 0)
    monkeypatch.setattr("followd.ingest.ingester._LOOK_AGAIN", 0.05)


@pytest.fixture
def brisk_installations(brisk_tokens, monkeypatch):
    """A changed list of installations is noticed at once too, and shared among the replicas."""
    monkeypatch.setattr("followd.ingest.source_ingest._LIST_INTERVAL", 0.05)
    monkeypatch.setattr("followd.runtime.heartbeat._INTERVAL", 0.1)
    monkeypatch.setattr("followd.runtime.leases._BETWEEN_MOVES", 0)
