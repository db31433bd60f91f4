"""Finding a split's Parquet files on the Hugging Face Hub, or in its cache when offline."""

import glob
import re
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from repairgym.errors import InputError

_DEFAULT_SPLITS = ("test", "train")


def split_files(name: str, split: str | None) -> list[Path]:
    """Download one split of a data set: by default `test`, or `train` where there is no `test`."""
    from huggingface_hub import HfApi, errors

    wanted = (split,) if split else _DEFAULT_SPLITS
    try:
        for candidate in wanted:
            if files := _download(name, candidate):
                return files
        try:
            splits = _split_names(HfApi().list_repo_files(name, repo_type="dataset"))
        except errors.OfflineModeIsEnabled:
            raise InputError(
                f"hf:{name}: split {' or '.join(wanted)} is not in the cache. "
                "Load it once without HF_HUB_OFFLINE."
            ) from None
    except errors.HFValidationError:
        raise InputError(f"hf:{name}: this is not a data set's name. Write hf:OWNER/NAME.") from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"hf:{name}: no such data set, or no access to it. Check the name, or run `hf auth login`."
        ) from None
    except (OSError, errors.HfHubHTTPError) as error:
        raise InputError(
            f"hf:{name}: could not be downloaded ({str(error).strip().splitlines()[0]}). "
            "Check the connection and HF_HUB_OFFLINE, or give the path of a local copy."
        ) from error
    if not splits:
        raise InputError(f"hf:{name}: it has no Parquet files. Download its task file and give that path.")
    raise InputError(
        f"hf:{name}: there is no split {' or '.join(wanted)}. Choose one of: {', '.join(splits)}."
    )


def _download(name: str, split: str) -> list[Path]:
    from huggingface_hub import snapshot_download

    patterns = [
        f"{folder}{glob.escape(split)}{rest}.parquet" for folder in ("", "*/") for rest in ("", "-*", "/*")
    ]
    # Asking for the card too keeps the library from warning about a default split that is absent.
    snapshot = Path(snapshot_download(name, repo_type="dataset", allow_patterns=[*patterns, "README.md"]))
    # The cached folder may hold other splits from earlier calls.
    return sorted(
        path
        for path in snapshot.rglob("*.parquet")
        if any(fnmatchcase(path.relative_to(snapshot).as_posix(), pattern) for pattern in patterns)
    )


def _split_names(files: list[str]) -> list[str]:
    """A split is named by its files (`data/test-00000-of-00001.parquet`) or folder (`test/0000.parquet`)."""
    paths = [PurePosixPath(file) for file in files if file.endswith(".parquet")]
    return sorted(
        {path.parent.name if path.stem.isdigit() else re.sub(r"-\d.*", "", path.stem) for path in paths}
    )
