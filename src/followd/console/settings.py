"""The console's token, and the address that it listens on."""

import ipaddress
import secrets

from followd.environment import Address
from followd.errors import FollowdError
from followd.masking import keep_secret
from followd.settings import Settings
from followd.text import printable

_SHORTEST_PUBLIC_TOKEN = 16


def listen_address(text: str) -> Address:
    try:
        return Address.parse(text)
    except ValueError:
        raise FollowdError(
            f"--listen must be host:port, such as 127.0.0.1:9465, not {printable(text)!r}"
        ) from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost" or host.lower().endswith(".localhost")


def choose_token(settings: Settings, address: Address) -> str:
    """The configured token, or else a new one."""
    if not settings.console_token:
        keep_secret(token := secrets.token_urlsafe(24), configured=True)
        return token
    token = settings.console_token.get_secret_value()
    if len(token) < _SHORTEST_PUBLIC_TOKEN and not is_loopback(address.host):
        raise FollowdError(
            f"FOLLOWD_CONSOLE_TOKEN needs {_SHORTEST_PUBLIC_TOKEN} characters or more when the "
            "console listens beyond loopback; make one with: openssl rand -hex 24"
        )
    return token


def refuse_metrics_port(settings: Settings, address: Address) -> None:
    if address.port and address.port == Address.parse(settings.listen).port:
        raise FollowdError(
            f"port {address.port} is the one for metrics (FOLLOWD_LISTEN), which is usually open "
            "to more than should see conversations; give --listen another"
        )
