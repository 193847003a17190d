"""Settings, from the environment or `.env`."""

import base64
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import unquote, urlsplit

from dotenv import dotenv_values
from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from followd.errors import FollowdError
from followd.text import keep_secret, nearest, printable

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_DURATION = re.compile(
    r"(\d{1,9}(?:\.\d+)?) ?(ms|s(?:econds?)?|m(?:inutes?)?|h(?:ours?)?|d(?:ays?)?|w(?:eeks?)?)"
)


def parse_duration(value: object) -> object:
    if not isinstance(value, str) or value.startswith("P"):
        return value
    if not (match := _DURATION.fullmatch(value)):
        raise ValueError("must be a number with a unit, such as 500ms, 30s, 12h or 90d")
    unit = "ms" if match[2] == "ms" else match[2][0]
    return float(match[1]) * _UNITS[unit]


def _http_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ValueError("must be a URL that starts with https:// or http://")
    return url


def _api_url(url: str) -> str:
    parts = urlsplit(_http_url(url))
    if parts.username or parts.query or parts.fragment:
        raise ValueError("must have no user, password, query or fragment")
    return url.rstrip("/")


def postgres_url(url: str) -> str:
    """The URL as asyncpg takes it, also when it names a SQLAlchemy driver."""
    url, found = re.subn(r"^postgres(ql)?(\+\w+)?://", "postgresql://", url.strip())
    if not found:
        raise ValueError("must look like postgresql://user:password@host:5432/database")
    if password := re.match(r"postgresql://[^:/]*:([^@]*)@", url):
        keep_secret(unquote(password[1]))
    return re.sub(r"([?&])ssl=", r"\1sslmode=", url)


Duration = Annotated[
    timedelta, BeforeValidator(parse_duration), Field(gt=timedelta(0), le=timedelta(days=36500))
]
ApiUrl = Annotated[str, AfterValidator(_api_url)]


class Settings(BaseSettings):
    """Every setting. A field without an alias is read from `FOLLOWD_` plus its name."""

    model_config = SettingsConfigDict(
        env_prefix="FOLLOWD_",
        env_file=".env",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        extra="ignore",
        frozen=True,
        hide_input_in_errors=True,
        validate_by_name=True,
    )

    wamp_api: ApiUrl | None = Field(None, validation_alias="WAMP_API")
    wamp_token: SecretStr | None = Field(None, validation_alias="WAMP_TOKEN")
    wamp_token_file: Path | None = Field(None, validation_alias="WAMP_TOKEN_FILE")
    wardrik_api: ApiUrl | None = Field(None, validation_alias="WARDRIK_API")
    wardrik_token: SecretStr | None = Field(None, validation_alias="WARDRIK_TOKEN")
    wardrik_token_file: Path | None = Field(None, validation_alias="WARDRIK_TOKEN_FILE")

    database_url: SecretStr | None = Field(
        None, validation_alias=AliasChoices("FOLLOWD_DATABASE_URL", "DATABASE_URL")
    )
    database_schema: str = Field("followd", validation_alias="FOLLOWD_SCHEMA")
    migrate: bool = True
    embedded: bool = True
    data_dir: Path | None = None
    retention: Duration | None = None

    listen: str = "127.0.0.1:9464"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["auto", "json", "console"] = "auto"

    max_streams: int = Field(31, ge=0, le=63)
    rate_reserve: float = Field(0.25, ge=0, allow_inf_nan=False)
    sweep_interval: Duration = timedelta(days=1)
    reconnect_spread: Duration = timedelta(seconds=30)
    silence_timeout: Duration = timedelta(seconds=45)
    lease: Duration = timedelta(seconds=10)
    retry_cap: Duration = timedelta(seconds=60)
    shutdown_timeout: Duration = timedelta(seconds=10)

    webhook_url: SecretStr | None = None
    webhook_secret: SecretStr | None = None
    webhook_types: Annotated[list[str], NoDecode] = ["*"]

    @classmethod
    def load(cls) -> Self:
        """Read the settings, or raise one line that names the wrong one."""
        try:
            return cls()
        except ValidationError as error:
            problem = error.errors()[0]
            reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
            names = [str(name) for name in problem["loc"][:1]]
            names = [variable(name) if name in cls.model_fields else name for name in names]
            raise FollowdError(" ".join([*names, reason])) from None
        except (UnicodeError, OSError):
            raise FollowdError(".env cannot be read; save it as UTF-8 text") from None

    @property
    def required_database_url(self) -> str:
        if self.database_url is None:
            raise FollowdError(
                "FOLLOWD_DATABASE_URL is not set; set it, or DATABASE_URL, "
                "to postgresql://user:password@host:5432/database"
            )
        return self.database_url.get_secret_value()

    @field_validator("*", mode="before")
    @classmethod
    def _trim(cls, value: object) -> object:
        return value.strip() if isinstance(value, str) else value

    @field_validator("log_level", "log_format", mode="before")
    @classmethod
    def _lower(cls, value: str) -> str:
        return value.lower()

    @field_validator("database_url")
    @classmethod
    def _check_database_url(cls, url: SecretStr | None) -> SecretStr | None:
        return url and SecretStr(postgres_url(url.get_secret_value()))

    @field_validator("database_schema")
    @classmethod
    def _check_schema(cls, name: str) -> str:
        return schema_name(name)

    @field_validator("listen")
    @classmethod
    def _check_listen(cls, address: str) -> str:
        if not (match := re.fullmatch(r"[^/\s]*:(\d{1,5})", address)) or int(match[1]) > 65535:
            raise ValueError("must be host:port, such as 127.0.0.1:9464")
        return address

    @field_validator("webhook_url")
    @classmethod
    def _check_webhook_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url:
            keep_secret(_http_url(url.get_secret_value()))
        return url

    @field_validator("webhook_secret")
    @classmethod
    def _check_webhook_secret(cls, secret: SecretStr | None) -> SecretStr | None:
        if secret:
            keep_secret(secret.get_secret_value())
            signing_key(secret)
        return secret

    @field_validator("webhook_types", mode="before")
    @classmethod
    def _split_types(cls, globs: object) -> object:
        return re.findall(r"[^\s,]+", globs) if isinstance(globs, str) else globs

    @model_validator(mode="after")
    def _check_webhook(self) -> Self:
        if self.webhook_url and not self.webhook_secret:
            raise ValueError(
                "FOLLOWD_WEBHOOK_URL needs FOLLOWD_WEBHOOK_SECRET; "
                "make one with: echo whsec_$(openssl rand -base64 32)"
            )
        return self


def schema_name(name: str) -> str:
    if not re.fullmatch(r"(?!pg_)[A-Za-z_][A-Za-z0-9_-]{0,49}", name):
        raise ValueError("must be a name of up to 50 letters, digits, underscores and hyphens")
    return name


def signing_key(secret: SecretStr) -> bytes:
    """The key inside a Standard Webhooks secret."""
    encoded = secret.get_secret_value().removeprefix("whsec_")
    try:
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        key = b""
    if len(key) < 16:
        raise ValueError("must be whsec_ followed by at least 16 bytes in base64")
    return key


def unknown_variables() -> Iterator[str]:
    """A complaint about each variable that looks like a setting and is none."""
    known = {variable(field) for field in Settings.model_fields}
    known |= {"FOLLOWD_POSTGRES_BIN", "FOLLOWD_TEST_DATABASE_URL"}
    for name in sorted({*os.environ, *dotenv_values(".env", encoding="utf-8-sig")} - known):
        ours = name.startswith(("FOLLOWD_", "WAMP_", "WARDRIK_"))
        # Kubernetes sets variables like these for each Service.
        if ours and "_PORT" not in name and "_SERVICE_" not in name:
            yield f"{printable(name)} is not a setting, and is ignored{nearest(name, known)}"


def variable(field: str) -> str:
    """The environment variable that sets a field of `Settings`."""
    alias = Settings.model_fields[field].validation_alias
    if isinstance(alias, AliasChoices):
        return str(alias.choices[0])
    return str(alias or f"FOLLOWD_{field.upper()}")
