"""Pushes an export to a data set on the Hugging Face hub, in one commit."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from repairgym.errors import InputError, SetupError, without_logins

_CARD = "README.md"
_HUBS_OWN = ".gitattributes"


class HubTarget:
    """A data set to push to. Creating this checks the name and the token, and sends nothing."""

    def __init__(self, name: str, *, public: bool, overwrite: bool) -> None:
        from huggingface_hub import HfApi, errors, get_token
        from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

        self._name, self._is_public, self._overwrite = name.removeprefix("hf:"), public, overwrite
        try:
            validate_repo_id(self._name)
            is_name = "/" in self._name
        except errors.HFValidationError:
            is_name = False
        if not is_name:  # It is not repeated, in case it is a token.
            raise InputError("--push takes the name of a data set. Write it as OWNER/NAME.")
        if not (token := get_token()):
            raise InputError("A push needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
        if not (token.isascii() and token.isprintable()):  # The HTTP client would quote it in its error.
            raise InputError("The hub's token holds a stray character. Run `hf auth login`, or set HF_TOKEN.")
        self._token, self._api = token, HfApi(token=token, library_name="repairgym")

    def push(self, files: Mapping[str, Path], card: Path) -> str:
        """Upload files under their names in the card, and return the data set's address.

        A data set that is there already must be private unless `public` is set. Unless `overwrite` is set,
        it must hold nothing that the commit would replace with something else.
        """
        from huggingface_hub import CommitOperationAdd

        local = {**files, _CARD: card}
        with self._explaining_errors(card.parent):
            address = self._api.create_repo(
                self._name, repo_type="dataset", private=not self._is_public, exist_ok=True
            )
            found = self._api.dataset_info(self._name, files_metadata=True)
            if found.private is not True and not self._is_public:
                raise InputError(f"{self._name} is public. Give --public to publish there, or another name.")
            if found.private and self._is_public:
                raise InputError(
                    f"{self._name} is private, and a push never opens what it holds. "
                    "Leave out --public, or change that in its settings on the hub."
                )
            for held in found.siblings or ():
                digest = held.lfs.sha256 if held.lfs else held.blob_id
                if not (
                    self._overwrite
                    or held.rfilename == _HUBS_OWN
                    or _is_same(local.get(held.rfilename), digest)
                ):
                    raise InputError(
                        f"{self._name} holds a {held.rfilename} that is not this export's. "
                        "Give another name, or --overwrite to replace its card and files of the same names."
                    )
            self._api.create_commit(
                self._name,
                [CommitOperationAdd(name, path) for name, path in local.items()],
                repo_type="dataset",
                commit_message=f"Export {', '.join(files)} from repairgym",
                parent_commit=found.sha,  # A push that came between would go unchecked.
            )
        return without_logins(str(address))

    @contextmanager
    def _explaining_errors(self, folder: Path) -> Iterator[None]:
        kept = f"The export is whole in {folder}, and the same command tries again."
        try:
            yield
        except InputError as error:
            raise InputError(f"Nothing was pushed: {error} The export is whole in {folder}.") from None
        except Exception as error:  # noqa: BLE001 - the library passes on its HTTP client's errors.
            status = getattr(getattr(error, "response", None), "status_code", None)
            # The error and its traceback's variables may quote a request's headers, so it is not chained.
            cause = " ".join(str(error).replace(self._token, "***").split())[:400] or type(error).__name__
            if status in (401, 403):
                advice = "Check that the token may write there (`hf auth whoami`)."
                raise InputError(
                    f"The hub refused the push to {self._name} ({cause}). {advice} {kept}"
                ) from None
            raise SetupError(f"The push to {self._name} failed ({cause}). {kept}") from None


def _is_same(path: Path | None, digest: str | None) -> bool:
    """Compare a file with the hub's digest, which is git's for a small file and SHA-256 for a large one."""
    if not (path and digest):
        return False
    start = hashlib.sha256() if len(digest) == 64 else hashlib.sha1(b"blob %d\0" % path.stat().st_size)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: start).hexdigest() == digest
