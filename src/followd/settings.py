"""Settings, from the environment or `.env`."""

import base64
import difflib
import inspect
import os
import re
import weakref
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from dotenv import dotenv_values
from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    DotEnvSettingsSource,
    EnvSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)
from yarl import URL

from followd.dsn import postgres_url
from followd.environment import Address, plain_path, plain_value, require_readable
from followd.errors import FollowdError
from followd.event_filter import is_glob
from followd.masking import keep_passwords, keep_secret
from followd.text import nearest, printable

_ENV_FILE = ".env"
_ENVIRONMENT_ONLY = ("FOLLOWD_POSTGRES_BIN", "FOLLOWD_TEST_DATABASE_URL")
_PROXIES = ("HTTPS_PROXY", "HTTP_PROXY", "https_proxy", "http_proxy")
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
        valid = valid and "\\" not in parts.netloc  # Only newer versions of yarl refuse it.
        # Either would otherwise raise only when the client is made, or first connects.
        (URL(url).raw_host or "").encode("idna")
    except ValueError:
        valid = False
    if not valid:
        raise ValueError("must be a URL that starts with https:// or http://")
    if not url.isprintable() or url.count('"') % 2 or re.search(r"\s(;|//)|,$", url):
        raise ValueError("must be the URL alone, with no stray quote, comma or comment")
    return url


def api_url(url: str) -> str:
    parts = urlsplit(_http_url(url))
    if parts.username or parts.query or parts.fragment:
        raise ValueError("must have no user, password, query or fragment")
    if re.search(r"""[\s"',]""", url):
        raise ValueError("must be one URL alone, with no quotes or spaces")
    return url.rstrip("/")


def schema_name(name: str) -> str:
    name = plain_value(name)
    if not re.fullmatch(r"(?!pg_)[A-Za-z_][A-Za-z0-9_-]{0,49}", name):
        raise ValueError("must be a name of up to 50 letters, digits, underscores and hyphens")
    return name


def _split_globs(globs: object) -> object:
    if not isinstance(globs, str):
        return globs
    # Brackets around the whole value are a JSON or YAML list; others are a glob's character class.
    if listed := re.fullmatch(r"""\[(\s*["'].*|[^][]*)\]""", globs, re.DOTALL):
        globs = listed[1]
    return [plain_value(glob) for glob in re.findall(r"[^\s,]+", globs)]


def _check_globs(globs: list[str]) -> list[str]:
    if not (globs and all(map(is_glob, globs))):
        raise ValueError("must be globs with commas between them, such as *.run.failed,wardrik.*")
    return globs


_ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Duration = Annotated[
    timedelta, BeforeValidator(parse_duration), Field(gt=timedelta(0), le=timedelta(days=36500))
]
SchemaName = Annotated[str, AfterValidator(schema_name)]
ApiUrl = Annotated[str, AfterValidator(api_url)]


class Settings(BaseSettings):
    """Every setting. A field without an alias is read from `FOLLOWD_` plus its name."""

    model_config = SettingsConfigDict(
        env_prefix="FOLLOWD_",
        env_file=_ENV_FILE,
        env_file_encoding="utf-8-sig",
        extra="ignore",
        frozen=True,
        hide_input_in_errors=True,
        populate_by_name=True,
    )

    wamp_api: ApiUrl | None = Field(None, validation_alias="WAMP_API")
    wamp_token: SecretStr | None = Field(None, validation_alias="WAMP_TOKEN")
    wamp_token_file: Path | None = Field(None, validation_alias="WAMP_TOKEN_FILE")
    wamp_token_dir: Path | None = Field(None, validation_alias="WAMP_TOKEN_DIR")
    wardrik_api: ApiUrl | None = Field(None, validation_alias="WARDRIK_API")
    wardrik_token: SecretStr | None = Field(None, validation_alias="WARDRIK_TOKEN")
    wardrik_token_file: Path | None = Field(None, validation_alias="WARDRIK_TOKEN_FILE")

    database_url: SecretStr | None = Field(
        None, validation_alias=AliasChoices("FOLLOWD_DATABASE_URL", "DATABASE_URL")
    )
    database_schema: SchemaName = Field("followd", validation_alias="FOLLOWD_SCHEMA")
    database_password_file: Path | None = None
    max_connections: int = Field(24, ge=4, le=10_000)
    migrate: bool = True
    embedded: bool = True
    data_dir: Path | None = None
    retention: Duration | None = None

    listen: str = "127.0.0.1:9464"
    console_token: SecretStr | None = None
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _ANY_CASE] = "info"
    log_format: Annotated[Literal["auto", "json", "console"], _ANY_CASE] = "auto"

    max_streams: int = Field(47, ge=0, le=63)
    rate_reserve: float = Field(0.25, ge=0, allow_inf_nan=False)
    sweep_interval: Duration = timedelta(days=1)
    reconnect_spread: Duration = timedelta(seconds=30)
    silence_timeout: Duration = timedelta(seconds=45)
    lease: Duration = timedelta(seconds=10)
    retry_cap: Duration = timedelta(seconds=60)
    shutdown_timeout: Duration = timedelta(seconds=10)

    webhook_url: SecretStr | None = None
    webhook_secret: SecretStr | None = None
    webhook_types: Annotated[
        list[str], NoDecode, BeforeValidator(_split_globs), AfterValidator(_check_globs)
    ] = ["*"]

    def __init__(self, **values: Any) -> None:
        fields = type(self).model_fields
        aliases = {alias: field for field in fields for alias in _aliases(field)}
        options = inspect.signature(BaseSettings.__init__).parameters.keys() - {"values"}
        _require_fields(type(self), values.keys() - aliases.keys() - options)
        # Use each field's first alias: some pydantic-settings let the environment beat any other.
        given = {}
        for keyword, value in values.items():
            field = aliases.get(keyword, keyword)
            key = next(iter(_aliases(field)), field)
            if key in given:
                raise FollowdError(f"Settings got {field!r} twice, under two names; keep one")
            given[key] = value
        super().__init__(**given)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        _require_fields(type(self), update or {})
        copy = super().model_copy(update=update, deep=deep)
        copy._keep_secrets()
        return copy

    def model_post_init(self, context: object, /) -> None:
        self._keep_secrets()

    def _keep_secrets(self) -> None:
        """Have every secret masked in messages for as long as these settings live."""
        secrets = [each.get_secret_value() for _, each in self if isinstance(each, SecretStr)]
        urls = [*secrets, *(os.environ.get(name, "") for name in _PROXIES)]
        # A database URL is shown without its password, since the rest tells what went wrong.
        words = [each for each in secrets if not each.startswith("postgresql://")]
        words += [each.removeprefix("whsec_") for each in words]
        words.append(os.environ.get("PGPASSWORD", ""))
        kept = [*map(keep_passwords, urls), *(keep_secret(each, configured=True) for each in words)]
        weakref.finalize(self, kept.clear)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Read only followd's variables, and take one with just quotes or a comment as unset."""
        assert isinstance(env_settings, EnvSettingsSource)
        assert isinstance(dotenv_settings, DotEnvSettingsSource)
        names = {name for field in cls.model_fields for name in _variables(field)}
        if dotenv_settings.env_file == _ENV_FILE and Path(_ENV_FILE).is_file():
            require_readable(Path(_ENV_FILE), names)
        for source in (env_settings, dotenv_settings):
            source.env_vars = {
                name: value
                for name, value in source.env_vars.items()
                if name.upper() in names and value and plain_value(value)
            }
        return init_settings, env_settings, dotenv_settings, file_secret_settings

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
                "to postgresql://user:password@host:5432/database, or to postgresql:// alone "
                "to use the PG* variables"
            )
        return self.database_url.get_secret_value()

    @field_validator("*", mode="before")
    @classmethod
    def _clean(cls, value: object, info: ValidationInfo) -> object:
        if isinstance(value, SecretStr):
            value = value.get_secret_value()
        if not isinstance(value, str):
            return value
        is_path = cls.model_fields[str(info.field_name)].annotation == Path | None
        return plain_path(value) if is_path else plain_value(value)

    @field_validator("database_url")
    @classmethod
    def _check_database_url(cls, url: SecretStr | None) -> SecretStr | None:
        return url and SecretStr(postgres_url(url.get_secret_value()))

    @field_validator("listen")
    @classmethod
    def _check_listen(cls, address: str) -> str:
        Address.parse(address)
        return address

    @field_validator("webhook_url")
    @classmethod
    def _check_webhook_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url:
            _http_url(url.get_secret_value())
        return url

    @field_validator("webhook_secret")
    @classmethod
    def _check_webhook_secret(cls, secret: SecretStr | None) -> SecretStr | None:
        if secret:
            signing_key(secret)
        return secret

    @model_validator(mode="after")
    def _check_webhook(self) -> Self:
        if self.webhook_url and not self.webhook_secret:
            raise ValueError(
                "FOLLOWD_WEBHOOK_URL needs FOLLOWD_WEBHOOK_SECRET; "
                "make one with: echo whsec_$(openssl rand -base64 32)"
            )
        return self


def _require_fields(settings: type[Settings], keywords: Iterable[str]) -> None:
    fields = settings.model_fields
    for keyword in sorted(set(keywords) - fields.keys()):
        # The docs name a setting by its variable, so a mistaken keyword is often nearer to that.
        names = {
            variable(field).lower().removeprefix("followd_"): field
            for field in Settings.model_fields
        }
        names |= {field: field for field in fields}
        close = difflib.get_close_matches(keyword.lower().removeprefix("followd_"), names, 1, 0.4)
        advice = f"did you mean {names[close[0]]!r}?" if close else f"it has {', '.join(fields)}"
        raise FollowdError(f"Settings has no field {printable(keyword)!r}; {advice}")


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
    known = {*map(variable, Settings.model_fields), *_ENVIRONMENT_ONLY}
    read = {name for field in Settings.model_fields for name in _variables(field)}
    in_file = dotenv_values(_ENV_FILE, encoding="utf-8-sig")
    for name in _ENVIRONMENT_ONLY:
        if in_file.get(name) and name not in os.environ:
            yield f"{name} is ignored in .env; set it in the environment"
    for name in sorted({*os.environ, *in_file} - known - read):
        ours = name.startswith(("FOLLOWD_", "WAMP_", "WARDRIK_"))
        # Kubernetes sets variables like these for each Service.
        if ours and "_PORT" not in name and "_SERVICE_" not in name:
            yield f"{printable(name)} is not a setting, and is ignored{nearest(name, known)}"


def variable(field: str) -> str:
    """The environment variable that sets a field of `Settings`."""
    return _variables(field)[0]


def _variables(field: str) -> list[str]:
    return [*_aliases(field), f"FOLLOWD_{field.upper()}"]


def _aliases(field: str) -> list[str]:
    info = Settings.model_fields.get(field)
    alias = info and info.validation_alias
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return [choice for choice in choices if isinstance(choice, str)]
