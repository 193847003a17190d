"""The engine's SQL. Nothing here speaks HTTP."""
