"""Handlers to copy from. Run one with `followd run examples.billing:app`."""
