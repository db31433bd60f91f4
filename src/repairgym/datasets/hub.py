"""Finding a split's files on the Hugging Face Hub, or in its cache when offline."""

import glob
import re
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from repairgym.errors import InputError

_DEFAULT_SPLITS = ("test", "train")
_USUAL_SPLITS = {*_DEFAULT_SPLITS, "dev", "validation"}
_SUFFIXES = (".parquet", ".jsonl", ".jsonl.gz")


def split_files(name: str, split: str | None) -> list[Path]:
    """Download one split of a data set: by default `test`, or `train` where there is no `test`."""
    from huggingface_hub import HfApi, errors

    wanted = (split,) if split else _DEFAULT_SPLITS
    try:
        for candidate in wanted:
            if files := _download(name, _patterns(candidate)):
                return files
        try:
            listed = HfApi().list_repo_files(name, repo_type="dataset")
        except errors.OfflineModeIsEnabled:
            # The cache cannot tell a whole set without splits from some of its folders.
            raise InputError(
                f"hf:{name}: split {' or '.join(wanted)} is not in the cache. "
                "Load it once without HF_HUB_OFFLINE, or name one of its files or folders as the split."
            ) from None
        splits = _split_names(listed)
        if splits and not split and not _USUAL_SPLITS.intersection(splits):
            # As on the Hub, where no file names a split, all of them are one.
            return _download(name, [[f"*{suffix}"] for suffix in _SUFFIXES])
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
        raise InputError(
            f"hf:{name}: it has no Parquet or JSON Lines files. Download its task file and give that path."
        )
    raise InputError(
        f"hf:{name}: there is no split {' or '.join(wanted)}. Choose one of: {', '.join(splits)}."
    )


def _patterns(split: str) -> list[list[str]]:
    """For each type of file, the names that a split's files can have."""
    stems = [f"{folder}{glob.escape(split)}{rest}" for folder in ("", "*/") for rest in ("", "-*", "/*")]
    return [[stem + suffix for stem in stems] for suffix in _SUFFIXES]


def _download(name: str, choices: list[list[str]]) -> list[Path]:
    """The files of the first choice that has any: a set often holds the same rows in two types."""
    from huggingface_hub import snapshot_download

    for patterns in choices:
        # Asking for the card too keeps the library from warning about a default split that is absent.
        folder = Path(snapshot_download(name, repo_type="dataset", allow_patterns=[*patterns, "README.md"]))
        # The cached folder may hold other splits from earlier calls.
        if files := sorted(
            path
            for path in folder.rglob("*")
            if any(fnmatchcase(path.relative_to(folder).as_posix(), pattern) for pattern in patterns)
        ):
            return files
    return []


def _split_names(files: list[str]) -> list[str]:
    """A split is named by its files (`data/test-00000-of-00001.parquet`) or folder (`java/gson.jsonl`)."""
    names = set()
    for path in (PurePosixPath(file) for file in files if file.endswith(_SUFFIXES)):
        stem = path.name.removesuffix(".gz").rpartition(".")[0]
        own = re.sub(r"-\d.*", "", stem)
        is_named = own != stem or own in _USUAL_SPLITS or path.parent.name in ("", "data")
        names.add(own if is_named else path.parent.name)
    return sorted(names)
