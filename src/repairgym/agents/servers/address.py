"""Where a server is, and the secrets that open it. None of those may reach a file, a log or an error."""

import base64
import os
from collections.abc import Mapping
from urllib.parse import parse_qsl, unquote, urlsplit

from repairgym.agents.config import public_url
from repairgym.agents.secrets import secrets_in
from repairgym.errors import SetupError


class Address:
    def __init__(self, url: str, key_variable: str, extra_body: Mapping[str, object]) -> None:
        if (public := public_url(url)) is None:
            raise SetupError("The server's address is not usable. Give one such as http://localhost:8000/v1.")
        parts = urlsplit(url.strip())
        self.url = public if parts.path.strip("/") else f"{public}/v1"
        self.is_local = parts.hostname in ("localhost", "127.0.0.1", "::1")
        self.query = dict(parse_qsl(parts.query))
        self.key_variable = key_variable
        self.key = os.environ.get(key_variable, "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise SetupError(
                f"{key_variable} holds a line break or a character that no key has. Set it again."
            )
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        login = base64.b64encode(f"{user}:{password}".encode()).decode() if user or password else ""
        self.headers = {"Authorization": f"Basic {login}"} if login else {}
        in_url = (password or user, login, parts.query, *self.query.values())
        self.secrets = (self.key, *in_url, *secrets_in(extra_body))
