"""Exceptions that cross followd's public surface."""


class FollowdError(Exception):
    """Something the user can mend. The message names cause and remedy, and holds no secret."""
