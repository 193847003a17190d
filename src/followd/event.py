"""The Event that handlers see, the form in which it is stored, and word that one exists."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import msgspec
from pydantic_core import SchemaSerializer, core_schema

from followd.installation import DEFAULT


class Record(
    msgspec.Struct,
    gc=False,
    omit_defaults=True,
    # These keys are the stored format: the `events` view reads them too.
    rename={
        "sequence": "s",
        "id": "i",
        "type": "t",
        "time": "at",
        "envelope": "e",
        "run_id": "r",
        "outcome": "o",
        "verbatim": "v",
        "marks_loss": "l",
    },
):
    """An Event as it is stored, in a form that no longer depends on its source."""

    sequence: int
    id: str
    type: str
    time: datetime
    envelope: msgspec.Raw
    """The envelope's JSON, with what Postgres refuses replaced by U+FFFD."""
    run_id: str | None = None
    outcome: str | None = None
    verbatim: str | None = None
    """The envelope's JSON as it was sent, if `envelope` had to differ."""
    marks_loss: bool = False
    """It stands in for the Events up to `sequence`, which the source no longer has."""


class Notice(NamedTuple):
    """A source's word that a log has reached at least `head`."""

    address: str
    head: int
    moved_at: datetime | None = None
    live: bool = True
    """The move is recent, so the log is served before backfill."""
    exact: bool = False
    """`head` is the log's true end."""
    must_reread: bool = False
    """The log may have been rewound, so read it even if it seems caught up."""


class _Payload(msgspec.Struct):
    data: Any = {}


class _Text:
    """Marks a payload that is a bare string, for as long as its Event lives.

    A subclass of `str` would be simpler, but msgspec and others refuse to encode one.
    """

    def __init__(self, text: str) -> None:
        # Python shares its shortest strings, and joining makes one that is nobody else's.
        self.text = "".join([text, ""])
        _texts[id(self.text)] = self


_texts: WeakValueDictionary[int, _Text] = WeakValueDictionary()
_decode_payload = msgspec.json.Decoder(_Payload).decode
_decode_records = msgspec.json.Decoder(list[Record]).decode


class Event(msgspec.Struct, frozen=True, dict=True):
    """One entry of a log. `log_id` and `sequence` identify it."""

    source: str
    """`"wamp"` or `"wardrik"`."""
    log_id: str
    sequence: int
    id: str
    type: str
    time: datetime
    run_id: str | None
    outcome: str | None
    """How the Run ended, such as `"completed"`; None unless this Event ends a Run."""
    installation: str
    """The name of the installation that it came from; `"default"` with a single token."""
    _record: Record

    @cached_property
    def data(self) -> Any:
        """The payload. Postgres always accepts it: NUL and lone surrogates are U+FFFD."""
        data = _decode_payload(self._record.envelope).data
        if isinstance(data, str):
            return self.__dict__.setdefault("_text", _Text(data)).text
        return data

    @cached_property
    def raw(self) -> dict[str, Any]:
        """The whole envelope, with every field and character as it was sent."""
        envelope: dict[str, Any] = json.loads(self._record.verbatim or bytes(self._record.envelope))
        return envelope

    def to_dict(self) -> dict[str, Any]:
        """Its fields and `data`, without `raw`, as JSON values. The result is yours to change."""
        return {
            "source": self.source,
            "log_id": self.log_id,
            "sequence": self.sequence,
            "id": self.id,
            "type": self.type,
            "time": self.time.isoformat(),
            "run_id": self.run_id,
            "outcome": self.outcome,
            "data": _decode_payload(self._record.envelope).data,
            "installation": self.installation,
        }

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """Makes `dict(event)` work, which is how FastAPI encodes a result of no declared type."""
        return iter(self.to_dict().items())

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        """Lets an Event be an endpoint's declared result, or a field of a pydantic model."""
        as_dict = core_schema.plain_serializer_function_ser_schema(
            cls.to_dict, return_schema=core_schema.dict_schema()
        )
        return core_schema.is_instance_schema(cls, serialization=as_dict)

    def __hash__(self) -> int:
        return hash((self.log_id, self.sequence))

    def __repr__(self) -> str:
        # No payload, because a repr ends up in logs.
        return f"<Event {self.type!r} at {self.sequence} of {self.log_id!r}>"


# Pydantic looks for this where it meets an Event in a value that is declared as `dict` or `Any`.
Event.__pydantic_serializer__ = SchemaSerializer(Event.__get_pydantic_core_schema__())  # type: ignore[attr-defined]


def pack(records: Sequence[Record]) -> bytes:
    """The body of a stored page."""
    return msgspec.json.encode(records)


def unpack(source: str, log_id: str, body: bytes, installation: str = DEFAULT) -> list[Event]:
    """The Events of a stored page."""
    return events_of(source, log_id, _decode_records(body), installation)


def events_of(
    source: str, log_id: str, records: Sequence[Record], installation: str
) -> list[Event]:
    return [
        Event(
            source, log_id, r.sequence, r.id, r.type, r.time, r.run_id, r.outcome, installation, r
        )
        for r in records
    ]


def is_payload(text: str) -> bool:
    """Whether this very object is an Event's `data`."""
    return id(text) in _texts


def record_of(event: Event) -> Record:
    return event._record
