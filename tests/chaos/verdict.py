"""Comparing what the handlers did with what the sources hold. Pure."""

from collections import Counter

HANDLERS = ("single", "batch", "later")


def judge_effects(handler, effects, logs):
    """`effects` are (log_id, sequence, id) in order; one without a log marks a replay.

    Between replays each log must run 1, 2, 3..., and after the last it must reach its end.
    """
    position = Counter()
    for log_id, sequence, event_id in effects:
        if log_id is None:
            position.clear()
            continue
        if sequence <= position[log_id]:
            yield f"{handler} doubled or reordered {log_id} {sequence}"
        elif sequence > position[log_id] + 1:
            yield f"{handler} lost {log_id} {position[log_id] + 1}"
        if [event_id] != logs.get(log_id, [])[sequence - 1 : sequence]:
            yield f"{handler} recorded the id {event_id} for {log_id} {sequence}"
        position[log_id] = max(position[log_id], sequence)
    yield from _unfinished(handler, position, logs)


def judge_calls(calls, logs):
    """A listener may hear an Event again, but never before the one that precedes it."""
    position = Counter()
    for log_id, sequence in calls:
        if sequence > position[log_id] + 1:
            yield f"listener lost {log_id} {position[log_id] + 1}"
        position[log_id] = max(position[log_id], sequence)
    yield from _unfinished("listener", position, logs)


def _unfinished(handler, position, logs):
    for log_id, ids in logs.items():
        if position[log_id] < len(ids):
            yield f"{handler} lost {log_id} {position[log_id] + 1} to {len(ids)}"
