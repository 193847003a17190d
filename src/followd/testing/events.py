"""Making up an Event."""

import json
import uuid
from datetime import UTC, datetime
from typing import Any

from followd.errors import FollowdError
from followd.event import Event, pack, unpack
from followd.sources.wamp import wire as wamp
from followd.sources.wardrik import wire as wardrik
from followd.sources.wardrik.addresses import AUDIT, Conversation


def make_event(
    type: str = "wamp.run.progress",
    data: Any = None,
    *,
    log_id: str | None = None,
    sequence: int = 0,
    run_id: str | None = None,
    id: str | None = None,
    time: datetime | None = None,
    source: str | None = None,
) -> Event:
    """An Event as followd would read it from its source, with `outcome` and `raw` to match.

    `source` follows from `type`. An Event left at sequence 0 is numbered by `deliver`.
    """
    source = source or ("wardrik" if type.startswith("wardrik.") else "wamp")
    log_id = log_id or ("agents/test" if source == "wardrik" else "test-session")
    stamp = (time or datetime.now(UTC)).isoformat()
    envelope = {"id": id or str(uuid.uuid4()), "type": type, "data": {} if data is None else data}
    if source == "wardrik":
        envelope |= {"specversion": "1.0", "time": stamp, "sequence": f"{sequence:012d}"}
        if log_id != AUDIT and log_id.startswith("agents/"):
            agent, conversation = Conversation.at(log_id)
            envelope |= {"agent": agent, **({"conversation": conversation} if conversation else {})}
        if run_id:
            envelope["traceparent"] = f"00-{run_id}-{uuid.uuid4().hex[:16]}-01"
    else:
        subject = {"sessionId": log_id, **({"runId": run_id} if run_id else {})}
        envelope |= {"createdAt": stamp, "sequence": sequence, "subject": subject}
    records, _, flaw = (wardrik if source == "wardrik" else wamp).events(
        [json.dumps(envelope).encode()]
    )
    if flaw:
        raise FollowdError(f"followd would not store this Event: {flaw}")
    records[0].run_id = run_id or records[0].run_id
    return unpack(source, log_id, pack(records))[0]
