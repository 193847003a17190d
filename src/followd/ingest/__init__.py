"""What to fetch next, and storing what was fetched."""
