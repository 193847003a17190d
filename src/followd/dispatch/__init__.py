"""Running handlers: grouping, failure and backoff."""
