"""Comparing what the samples hold with what the product makes of them."""

import base64
import json
import re
import zlib
from pathlib import Path

import pyarrow.parquet
import pytest
from pydantic_core import to_jsonable_python
from stored.write import checksums

import repairgym
from repairgym import RepairGymError
from repairgym.versions import FORMAT_VERSION

VERSIONS = sorted(Path(__file__).parent.glob("v[0-9]*"))


def rows(path):
    """The rows of a table, or a JSON file's one object."""
    if str(path).endswith(".parquet"):
        return pyarrow.parquet.read_table(path).to_pylist()
    text = Path(path).read_text("utf-8")
    if str(path).endswith(".jsonl"):
        return [json.loads(line) for line in text.splitlines() if line]
    return value if isinstance(value := json.loads(text), list) else [value]


def assert_holds(now, stored, ignoring=()):
    """`now` has every value of `stored`. A later release may add fields, and write its own version."""
    _compare(to_jsonable_python(now), stored, {"repairgym_format", *ignoring}, "")


def _compare(now, stored, ignoring, place):
    if isinstance(stored, dict):
        for key in stored.keys() - ignoring:
            # A default need not be written out.
            assert key in now or not stored[key], f"{place}/{key} is lost"
            _compare(now.get(key, stored[key]), stored[key], ignoring, f"{place}/{key}")
    elif isinstance(stored, list):
        assert len(now) == len(stored), place
        for index, pair in enumerate(zip(now, stored, strict=True)):
            _compare(*pair, ignoring, f"{place}/{index}")
    else:
        assert now == stored, place


def page_index(folder):
    packed = re.search('<template id="index">(.*?)<', repairgym.view(folder).read_text("utf-8"))[1]
    return json.loads(zlib.decompress(base64.b64decode(packed)))


def assert_refused_untouched(pattern, job):
    """Raises the version in the files that match, which `job` must then refuse before it changes any."""
    files = list(Path().glob(pattern))
    assert files
    for file in files:
        assert FORMAT_VERSION < 9, "A tensor file's header must keep its length."
        data, count = re.subn(rb'(repairgym_format"? ?[:=] ?"?)\d', rb"\g<1>9", file.read_bytes())
        assert count
        file.write_bytes(data)
    before = set(checksums(Path()).splitlines())
    with pytest.raises(RepairGymError, match=r"a later release wrote this, in format 9.*Upgrade repairgym"):
        job()
    assert before <= set(checksums(Path()).splitlines())
