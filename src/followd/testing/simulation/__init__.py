"""What the simulators of all sources have in common."""
