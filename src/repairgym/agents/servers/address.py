"""Where a server is, and the secrets that open it. None of those may reach a file, a log or an error."""

import base64
import os
import re
from urllib.parse import parse_qsl, unquote, urlsplit

from repairgym.agents.config import public_url
from repairgym.errors import SetupError

_HALF_MASKED = re.compile(r"[\w-]{1,40}\*{3,}[\w-]*")
# Shorter ones are stand-ins, such as `none`, and hiding them would garble messages.
_SHORTEST_SECRET = 6


class Address:
    def __init__(self, url: str, key_variable: str) -> None:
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
        secrets = (self.key, password or user, login, parts.query, *self.query.values())
        self._secrets = sorted((each for each in secrets if len(each) >= _SHORTEST_SECRET), key=len)

    def hide_secrets(self, text: str) -> str:
        """Servers quote the key that they refuse, whole or in part."""
        for secret in reversed(self._secrets):
            text = text.replace(secret, "[hidden]")
        return _HALF_MASKED.sub("[hidden]", text)
