"""Access control: a bearer key or, without one, checks of Host and Origin against cross-site requests."""

import os
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address

from lcerank.config.server import API_KEY_VARIABLE
from lcerank.errors import InputError
from lcerank.serving.responses import RequestError

# These expose no user data, and probes and browsers request them without a key.
PUBLIC_PATHS = {"/", "/docs", "/openapi.json", "/health", "/ready"}

_LOOPBACK_HOST_PATTERN = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class AccessPolicy:
    key: str = field(repr=False)
    allows_any_host: bool

    @classmethod
    def from_environment(cls, address: str, no_key: bool) -> AccessPolicy:
        """Return the policy of a server that listens on the IP address `address`."""
        key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not (key or no_key or ip_address(address).is_loopback):
            raise InputError(
                f"Other machines can reach {address}, so the server needs a key: set {API_KEY_VARIABLE}. "
                "If a proxy or firewall controls access to the port, pass --no-key."
            )
        return cls(key, allows_any_host=no_key)

    def authorize_request(self, path: str, headers: Mapping[str, str]) -> None:
        if not self.key:
            self._check_same_origin(headers.get("host", ""), headers.get("origin"))
        elif path not in PUBLIC_PATHS:
            self._check_key(headers.get("authorization", ""))

    def _check_key(self, authorization: str) -> None:
        scheme, _, token = authorization.partition(" ")
        is_valid = secrets.compare_digest(token.strip().encode("latin-1"), os.fsencode(self.key))
        if scheme.lower() != "bearer" or not is_valid:
            message = "The key is missing or wrong. Send the header 'Authorization: Bearer KEY'."
            raise RequestError(401, message, {"WWW-Authenticate": "Bearer"})

    def _check_same_origin(self, host: str, origin: str | None) -> None:
        """Reject cross-site requests: a web page can post to loopback, and read the response through DNS rebinding."""
        if not self.allows_any_host and not _LOOPBACK_HOST_PATTERN.fullmatch(host):
            message = f"Without a key, Host must be localhost. To use another host name, set {API_KEY_VARIABLE}."
            raise RequestError(403, message)
        if origin is not None and origin.partition("://")[2] != host:
            raise RequestError(403, "This server has no key, so it rejects cross-origin requests.")
