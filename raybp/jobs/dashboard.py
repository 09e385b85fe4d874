"""Calls to a Ray dashboard's REST API.

Ray's own client has no time limits, lets RAY_ADDRESS override the address that it is given, and cannot download.
"""

import json
import os
import re
from pathlib import Path
from typing import IO, Any
from urllib.parse import urljoin, urlsplit

import requests
from requests.structures import CaseInsensitiveDict

from raybp.cluster.connection import users_setting
from raybp.errors import ClusterError, InputError

LEAST_RAY = (2, 61)
_SECONDS = (10, 120)  # To connect, and for the next byte.
_SHORTEST_SECRET = 6
_TOKEN_ADVICE = "Put the cluster's token in RAY_AUTH_TOKEN, or in the file that RAY_AUTH_TOKEN_PATH names."


class UnreachableError(ClusterError):
    """The dashboard does not answer, which may pass."""


class Dashboard:
    """A Ray dashboard that answers, and whose version is recent enough."""

    def __init__(self, url: str | None) -> None:
        self.url = _checked_url(url or os.environ.get("RAYBP_DASHBOARD"))
        self._headers, self._has_token = _users_headers(), False
        try:
            version = str(self.json("GET", "/api/version")["ray_version"])
        except (TypeError, KeyError):
            raise self._not_ray() from None
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < LEAST_RAY:
            raise ClusterError(
                f"The cluster at {self.url} runs Ray {version}, but raybp needs {LEAST_RAY[0]}.{LEAST_RAY[1]} or later."
            )

    def json(self, method: str, path: str, **options: Any) -> Any:
        """Return the answer, or None if there is no such thing."""
        response = self.request(method, path, **options)
        try:
            return None if response is None else response.json()
        except ValueError:
            raise self._not_ray() from None

    def download(self, node: str, name: str, file: IO[bytes]) -> None:
        """Copy a file from a node's folder of logs."""
        query = {"node_id": node, "filename": name, "lines": -1, "timeout": 24 * 3600}
        response = self.request("GET", "/api/v0/logs/file", params=query, stream=True)
        if response is None:
            raise ClusterError(f"{self.url} does not serve files.")
        try:
            file.writelines(response.iter_content(2**20))
        except requests.RequestException as error:
            raise self._unreachable(error) from None

    def request(self, method: str, path: str, **options: Any) -> requests.Response | None:
        """Return the response, or None for a 404. The user's token is sent only to a dashboard that asks for one."""
        try:
            response = requests.request(
                method,
                self.url + path,
                headers=self._headers,
                timeout=_SECONDS,
                allow_redirects=False,
                **options,
            )
        except requests.RequestException as error:
            raise self._unreachable(error) from None
        if response.status_code == 401 and not self._has_token:
            # A gateway may use up the standard header, or strip it. Ray then reads its own.
            bearer, self._has_token = f"Bearer {self._token()}", True
            for name in ("Authorization", "X-Ray-Authorization"):
                self._headers.setdefault(name, bearer)
            return self.request(method, path, **options)
        # Following a redirect would turn a POST into a GET, which submits nothing.
        if 300 <= response.status_code < 400:
            target = urlsplit(urljoin(self.url, response.headers.get("Location", "")))
            raise ClusterError(
                f"{self.url} redirects to {target.scheme}://{target.netloc.rpartition('@')[2]}. If the dashboard is "
                "there, give that address. If it is a login page, put your credentials in RAY_JOB_HEADERS."
            )
        if response.status_code == 413:
            raise ClusterError(
                f"{self.url} refused an upload as too large. Let its gateway take 64 MiB a request, or put the "
                "inputs at URIs and add --installed."
            )
        if response.status_code in (401, 403):
            raise ClusterError(f"{self.url} refused the token. {_TOKEN_ADVICE}")
        if response.status_code == 404:
            return None
        if not response.ok:
            kind = UnreachableError if response.status_code in (502, 503, 504) else ClusterError
            last = (response.text.strip().splitlines() or [response.reason])[-1]
            raise kind(f"{self.url} answered {response.status_code}: {self.redacted(last)[:300]}")
        return response

    def redacted(self, text: str) -> str:
        """Return text with the token, and any long value of a header, blanked out."""
        for secret in (value.removeprefix("Bearer ") for value in self._headers.values()):
            text = text.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else text
        return text

    def _token(self) -> str:
        token = users_setting("RAY_AUTH_TOKEN").strip()
        path = Path(users_setting("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()
        try:
            token = token or path.read_text(errors="replace").strip()
        except OSError:
            raise ClusterError(f"{self.url} needs a token. {_TOKEN_ADVICE}") from None
        if not re.fullmatch(r"[!-~]+", token):
            raise ClusterError(f"The token is empty, or has characters that no token has. {_TOKEN_ADVICE}")
        return token

    def _not_ray(self) -> ClusterError:
        return ClusterError(f"{self.url} answers, but not as a Ray dashboard. Its port is usually 8265.")

    def _unreachable(self, error: BaseException) -> UnreachableError:
        while error.__context__ is not None:
            error = error.__context__
        cause = getattr(error, "strerror", None) or type(error).__name__
        return UnreachableError(f"No Ray dashboard answers at {self.url}: {cause}. Its port is usually 8265.")


def _users_headers() -> CaseInsensitiveDict[str]:
    try:
        headers = CaseInsensitiveDict[str](json.loads(users_setting("RAY_JOB_HEADERS") or "{}"))
        if all(re.fullmatch(r"[!-~]([ -~]*[!-~])?", text) for pair in headers.items() for text in pair):
            return headers
    except (ValueError, TypeError, AttributeError):
        pass
    raise InputError('RAY_JOB_HEADERS must be a JSON object of plain text, as in {"Cookie": "session=..."}.')


def _checked_url(url: object) -> str:
    if not url:
        raise InputError("Name the cluster's dashboard: --dashboard http://HEAD:8265, or RAYBP_DASHBOARD.")
    if "@" in str(url):
        raise InputError(f"The dashboard's address cannot hold a password. {_TOKEN_ADVICE}")
    text = str(url).strip().rstrip("/")
    text = text if "://" in text else f"http://{text}"
    try:
        parts = urlsplit(text)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound or "?" in text or "#" in text:
        raise InputError(
            f"A dashboard's address is like http://10.0.0.5:8265, not {text.partition('?')[0]!r}."
        )
    return text
