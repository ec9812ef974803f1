"""Settings of the HTTP server."""

from dataclasses import dataclass

from lcerank.config.settings import BOOLEAN, Config, Constraint, declare_setting, require_integer, require_text

API_KEY_VARIABLE = "LCERANK_API_KEY"

_PORT = Constraint(
    lambda value: type(value) is int and 0 <= value <= 65535,
    "a port from 1 to 65535, or 0 for any free port",
    {"type": int, "metavar": "N"},
)


@dataclass(frozen=True, kw_only=True)
class ServerConfig(Config):
    host: str = declare_setting(
        "127.0.0.1",
        require_text("an address of this machine", "ADDRESS"),
        f"address to listen on; any but loopback requires a key in {API_KEY_VARIABLE}",
    )
    port: int = declare_setting(8000, _PORT, "port to listen on; 0 selects a free port")
    no_key: bool = declare_setting(False, BOOLEAN, "accept requests on any address and host name without a key")
    max_documents: int = declare_setting(10_000, require_integer(), "maximum documents per request")
    max_tokens: int = declare_setting(1_000_000, require_integer(), "maximum model input tokens per request")
    max_megabytes: int = declare_setting(16, require_integer(), "maximum size of a request body")
    max_json_values: int = declare_setting(150_000, require_integer(), "maximum JSON values in a request body")
    max_requests: int = declare_setting(64, require_integer(), "maximum concurrent requests; others get 429")

    @property
    def max_bytes(self) -> int:
        return self.max_megabytes << 20
