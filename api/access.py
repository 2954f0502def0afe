"""Who may call: checks of the Host, the Origin and the token."""

import hmac
import ipaddress
import time
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.requests import cookie_parser

from api.callers import Caller
from api.problems import ForbiddenError, UnauthorizedError
from api.wire import Headers
from app.services.errors import StartError
from app.settings import Settings

COOKIE = "graphkiln_login"
COOKIE_SECONDS = 7 * 24 * 3600
LOGIN_PATH = "/login"
HEALTH_PATHS = frozenset({"/v2/health/live", "/v2/health/ready"})

_FULL_ACCESS = Caller()
_API_PREFIXES = ("/api/", "/v2", "/metrics", "/openapi.json", "/static/")


def is_page(path: str) -> bool:
    return not path.startswith(_API_PREFIXES)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _bearer(headers: Headers) -> bytes | None:
    scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
    return given.strip() if scheme.lower() == b"bearer" else None


def _hostname(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


class Access:
    def __init__(self, settings: Settings) -> None:
        self._token = settings.token.get_secret_value().strip().encode() if settings.token else b""
        # A name that jobs can be stored with, and from which the token cannot be read
        self._runners = [
            (token, Caller(hmac.new(token, b"runner", "sha256").hexdigest()[:16]))
            for token in (secret.get_secret_value().encode() for secret in settings.run_tokens)
        ]
        self._hosts = {_hostname(host) or host for host in settings.allowed_hosts}
        self._allows_host = lru_cache(64)(self._is_allowed_host)
        if self._runners and (not self._token or self._token in dict(self._runners)):
            raise StartError("GRAPHKILN_RUN_TOKENS needs a GRAPHKILN_TOKEN that is none of them.")
        if not self._token and not _is_loopback(settings.host):
            raise StartError(
                f"Other machines could reach {settings.host!r}, so it needs a token. Set "
                "GRAPHKILN_TOKEN to a long random string, such as from `openssl rand -hex 32`."
            )

    @property
    def needs_token(self) -> bool:
        return bool(self._token)

    def check(self, method: str, path: str, headers: Headers) -> None:
        if path in HEALTH_PATHS:
            return
        host = headers.get(b"host", b"localhost")
        if not self._allows_host(host):
            raise ForbiddenError(
                f"This server does not answer as {host.decode('latin-1')!r:.100}. "
                "Add the name to GRAPHKILN_ALLOWED_HOSTS.",
                "host_not_allowed",
            )
        from_browser = b"origin" in headers or b"sec-fetch-site" in headers
        if from_browser and self._is_cross_origin(method, path, host, headers):
            raise ForbiddenError(
                "A page from another origin may not call this server. Behind a proxy, add its "
                "public name to GRAPHKILN_ALLOWED_HOSTS.",
                "cross_origin",
            )
        if self._token and path != LOGIN_PATH and not self._is_authorized(headers):
            if (caller := self.caller(headers)) is _FULL_ACCESS:
                raise UnauthorizedError(
                    "Send this server's token as `Authorization: Bearer TOKEN`."
                )
            caller.check_route(method, path)

    def caller(self, headers: Headers) -> Caller:
        """Whose request this is, if it has passed `check`."""
        for token, runner in self._runners:
            if hmac.compare_digest(_bearer(headers) or b"", token):
                return runner
        return _FULL_ACCESS

    def is_token(self, given: bytes) -> bool:
        return hmac.compare_digest(given.strip(), self._token)

    def new_cookie(self) -> str:
        """Proof of a login that expires, and from which the token cannot be read."""
        return self._signed(str(int(time.time()) + COOKIE_SECONDS))

    def _signed(self, expiry: str) -> str:
        return f"{expiry}.{hmac.new(self._token, expiry.encode(), 'sha256').hexdigest()}"

    def _is_allowed_host(self, host: bytes) -> bool:
        # A page that rebinds its own name to this address does not have the token.
        if "*" in self._hosts or (self._token and not self._hosts):
            return True
        name = _hostname(host.decode("latin-1"))
        return name in self._hosts or _is_loopback(name)

    def _is_cross_origin(self, method: str, path: str, host: bytes, headers: Headers) -> bool:
        if headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site"):
            followed_link = method == "GET" and headers.get(b"sec-fetch-dest") == b"document"
            return not (followed_link and is_page(path))
        if b"origin" not in headers:
            return False
        authority = headers[b"origin"].decode("latin-1").partition("://")[2].lower()
        if authority == host.decode("latin-1").lower():
            return False
        # A proxy may have replaced the Host with the address at which it reaches this server.
        name = _hostname(authority)
        return name not in self._hosts or name == _hostname(host.decode("latin-1"))

    def _is_authorized(self, headers: Headers) -> bool:
        if (given := _bearer(headers)) is not None:
            return self.is_token(given)
        cookie = cookie_parser(headers.get(b"cookie", b"").decode("latin-1")).get(COOKIE, "")
        expiry = cookie.partition(".")[0]
        genuine = hmac.compare_digest(cookie.encode(), self._signed(expiry).encode())
        return genuine and int(expiry) > time.time()
