"""Which service to call, and with which keys."""

import os
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from rollserve import keys
from rollserve.core import addresses
from rollserve.errors import BadRequestError
from rollserve.kube.release import Protocol, Release

DEFAULT_URL = "http://127.0.0.1:8000"

_KUBE_SCHEMES: dict[str, Protocol] = {"kube": "rest", "kube+grpc": "grpc"}
_DEFAULT_PORTS = {"http": 80, "https": 443, "grpc": 9000, "grpcs": 443}


@dataclass(frozen=True)
class Endpoint:
    url: str
    scheme: str
    address: str
    local: bool
    api_key: str | None = field(repr=False)
    admin_key: str | None = field(repr=False)

    def rest_url(self, port: int) -> str:
        """Beside gRPC, REST has that port. Behind TLS, only the host can be known."""
        host = self.address.rpartition(":")[0]
        others = {"grpc": f"http://{host}:{port}", "grpcs": f"https://{host}"}
        return others.get(self.scheme, self.url.rstrip("/"))

    def headers(self, admin: bool = False) -> dict[str, str]:
        """Sends the weaker key where it will do."""
        key = (self.admin_key or self.api_key) if admin else (self.api_key or self.admin_key)
        return {"authorization": f"Bearer {key}"} if key else {}


def find_endpoint(url: str | None, api_key: str | None, admin_key: str | None) -> Endpoint:
    url = (url or os.environ.get("ROLLSERVE_URL") or DEFAULT_URL).strip()
    scheme, _, name = url.partition("://")
    if scheme in _KUBE_SCHEMES:
        release = Release(name)
        if api_key is None and admin_key is None:
            api_key, admin_key = (key or "" for key in release.read_keys())
        url = release.url(_KUBE_SCHEMES[scheme])
    url = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port or _DEFAULT_PORTS[parts.scheme]
    except (KeyError, ValueError):
        host = None
    if not host:
        raise BadRequestError(
            f"{url!r} is not a service's URL, such as http://host:8000, grpc://host:9000 or "
            "http://[::1]:8000"
        )
    local = addresses.is_loopback(addresses.reachable(host))
    if api_key is None and admin_key is None:
        api_key, admin_key = _ambient_key("api_key", local), _ambient_key("admin_key", local)
    return Endpoint(url, parts.scheme, addresses.join(host, port), local, api_key, admin_key)


def _ambient_key(name: keys.KeyName, local: bool) -> str | None:
    """The keys that a local service made never leave this machine."""
    given = os.environ.get(f"ROLLSERVE_{name.upper()}", "").strip()
    return given or (keys.find(name) if local else None)
