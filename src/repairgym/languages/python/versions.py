"""Projects that take their version from git tags, which a snapshot does not have."""

import re

from packaging.version import InvalidVersion, Version

from repairgym.languages.python.project import Project

_READS_TAGS = re.compile(
    r"setuptools[-_]scm|use_scm_version|hatch[-_]vcs|flit[-_]scm|\bpbr\b|versioneer|versioningit|dunamai"
    r"|dynamic[-_]versioning|git[-_]versioning|vcversioner|source\s*=\s*.scm.|use_scm\b|git\W+describe"
)
_PACKAGING = ("pyproject.toml", "setup.cfg", "setup.py")
_NEWS = r"change(s|log)|history|news|releases?([-_]?notes)?|whats[-_]?new"
_CHANGELOG = re.compile(rf"(docs?/(\w+/)?)?({_NEWS})(\.\w+)?", re.IGNORECASE)
_RELEASE_NOTES = re.compile(rf"(?i)docs?/.*({_NEWS})[-_/]v?(?P<version>\d{{1,3}}(\.\d{{1,3}}){{1,2}})\.\w+")
_HEADING = re.compile(r"^[#\[ ]*(?:[A-Za-z][\w-]* )?v?(\d{1,9}(?:\.\d{1,9}){1,3})\b", re.MULTILINE)


def reads_tags(project: Project) -> bool:
    return bool(_READS_TAGS.search(project.text(*_PACKAGING)))


def version_after(tag: str, distance: int) -> str | None:
    """As setuptools-scm numbers the commits after a tag, but without naming the commit."""
    found = re.search(r"\d+(\.\d+)+([-._]?(a|b|c|rc|alpha|beta|dev|post)[-._]?\d*)*", tag)
    try:
        version = Version(found[0] if found else tag)
    except InvalidVersion:
        return None
    if not distance:
        return version.public
    if version.is_devrelease:
        return f"{version.public.partition('.dev')[0]}.dev{distance}"
    return re.sub(r"\d+$", lambda last: str(int(last[0]) + 1), version.public) + f".dev{distance}"


def version_without_tags(project: Project) -> str:
    """The changelog's latest. A made-up low one would fail the project's and its plugins' own checks."""
    logs = [project.text(path) for path in project.files if _CHANGELOG.fullmatch(path)]
    found = [heading[1] for log in logs if (heading := _HEADING.search(log))]
    found += [notes["version"] for path in project.files if (notes := _RELEASE_NOTES.fullmatch(path))]
    return max(found, key=Version, default="0.0.0")


def tag_for(project: Project, version: str) -> str:
    """With the prefix that versioneer has been told to expect."""
    found = re.search(r"""tag_prefix[ \t]*=[ \t]*["']?((?:\w[\w-]*)?)""", project.text(*_PACKAGING))
    return f"{found[1] if found else 'v'}{version}"
