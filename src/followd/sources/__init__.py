"""HTTP and wire formats. Nothing here speaks SQL."""
