"""Checks a finished build, reads why a build or its check failed, and changes the recipe accordingly.

The check imports the project, collects some of its tests, and reads its metadata. Each rule for a change
knows a kind of failure, never a repository, and may propose what has been tried already.
"""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import Distribution
from os import PathLike
from typing import Any, Literal

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from repairgym.languages.interface import COMPILERS
from repairgym.languages.python import extensions
from repairgym.languages.python.imports import distribution_of, is_heavy
from repairgym.languages.python.recipe import RELEASED, Inferred, Mends, Repository, allowed_interpreters
from repairgym.languages.python.requirements import TEST_NAMES, plugins_for, requirement_name

_IMPORT = """
import importlib, os, sys, traceback
for name in sys.argv[1:]:
    print("\\0" + name, flush=True)
    try:
        module = importlib.import_module(name)
        print("\\1" + os.path.realpath(getattr(module, "__file__", None) or list(module.__path__)[0]))
    except BaseException:
        traceback.print_exc(file=sys.stdout)
"""
METADATA_COMMAND = r"""
site=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
{ grep -ls 'file://' "$site"/*.dist-info/direct_url.json | sed 's/direct_url.json$/METADATA/'
  cat "$site"/*.egg-link 2>/dev/null | grep ^/ |
    while read -r folder; do ls "$folder"/*.egg-info/requires.txt; done
} 2>/dev/null | while read -r file; do printf '\0%s\n' "${file##*/}"; head -c 100000 "$file"; done"""
"""Prints the metadata of each package that was installed from the repository."""
FROM_INDEX_COMMAND = r"""
cd "$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')" &&
for folder in *.dist-info; do grep -qs 'file://' "$folder/direct_url.json" || echo "${folder%%-*}"; done"""
"""Prints the name of each package that was installed from anywhere else."""

Stage = Literal["toolchain", "dependencies", "install"]

_NO_COMPILER = re.compile(
    r"(unable to execute|command|No such file or directory:) '[\w-]*(gcc|g\+\+|cc|c\+\+)'|Unknown compiler"
    r"|\b(gcc|cc|make): (command )?not found|No CMAKE_C(XX)?_COMPILER|linker `cc` not found"
)
_NO_MODULE = re.compile(r"(?<!could not import )No module named '?([A-Za-z_][\w.]*)")
_SKIPPED_FOR = re.compile(r"could not import '([A-Za-z]\w*)")
_NO_DISTRIBUTION = re.compile(
    r"No matching distribution found for ([^\s(]+)|The '([^']+)' distribution was not found"
    r"|Missing required plugins: ([\w.-]+)|No package metadata was found for ([\w.-]+)"
    r"|`?pip install \"?([A-Za-z][\w.-]*\w)"
)
_NO_LIBRARY = re.compile(r"\b(lib[\w.+-]+?)\.so\.(\d+)[\d.]*: cannot open shared object file")
_DEBIAN_LIBRARIES = dict.fromkeys(("libglib-2.0", "libgthread-2.0", "libgobject-2.0"), "libglib2.0-0")
_BUILD_NEEDS = {
    r"ft2build\.h|freetype2?\b.{0,40}(not found|could not)": "freetype",
    r"\bpng\.h|libpng\b.{0,40}not found": "libpng",
    r"jpeglib\.h|could not be found for jpeg": "libjpeg-turbo",
    r"\bzlib\.h|could not be found for zlib": "zlib",
    r"\bffi\.h": "libffi",
    r"openssl/\w+\.h": "openssl",
    r"libxml/\w+\.h|libxslt development": "libxslt",
    r"libpq-fe\.h|pg_config executable": "libpq",
    r"geos_c\.h|geos-config": "geos",
    r"gdal-config": "libgdal",
    r"libhdf5|\bhdf5\.h": "hdf5",
    r"\bcblas\.h|openblas.{0,40}not found": "openblas",
    r"pkg-config.{0,40}not (found|installed)": "pkg-config",
    r"(?i:cmake must be installed|cmake.{0,20}not found)|directory: 'cmake'": "cmake",
    r"swig.{0,40}(No such file|not found)": "swig",
    r"can't find Rust compiler|Cargo, the Rust package manager": "rust",
}
"""The conda-forge package for what a compiler or a build script says is missing."""
_NO_HEADER = re.compile(r"fatal error: ([a-z][a-z\d]+)(?:/[\w/]+)?\.h(?:pp)?: No such file")
_TOO_NEW_A_PYTHON = re.compile(
    r"cannot import name '?\w+'? from '(collections|inspect|typing|fractions)'"
    r"|module '(collections|inspect|ast|asyncio|time|platform|configparser|pkgutil)' has no attribute"
    r"|No module named '(imp|asyncore|asynchat|smtpd|cgi|imghdr|pipes|crypt|audioop|telnetlib)'"
    r"|no wheels with a matching Python|longintrepr\.h|has no member named .(tp_print|exc_type|curexc_\w+)"
    r"|newer than PyO3's maximum"
)
_TOO_OLD_A_PYTHON = re.compile(r"does not satisfy Python ?>=? ?(3\.\d+)")


@dataclass(frozen=True)
class Findings:
    """What the check saw."""

    import_errors: Mapping[str, str]
    """The traceback for each of the project's modules that does not come from the repository."""
    broken_optionals: Mapping[str, str]
    """The traceback for each optional module that is installed but cannot be imported."""
    collection: str
    """What pytest printed while it collected the sample."""
    collects: bool
    """Whether any test was collected or skipped. It is true where there was nothing to collect."""
    unmet: Sequence[str]
    """The requirements in the project's metadata that the lock does not satisfy."""
    unmet_for_tests: Sequence[str]
    uninstallable: Mapping[str, str]
    """The installer's output for each optional requirement that the build went on without."""
    copies: Sequence[str] = ()
    """The repository's own packages that were installed from an index."""

    @property
    def problem(self) -> str:
        """Say why no test could run in this image, or give an empty string."""
        if self.copies:
            return f"{self.copies[0]} is installed from an index, and not from the repository."
        for module, error in self.import_errors.items():
            return f"`import {module}` fails:\n{error[-2000:]}"
        return "" if self.collects else f"No test can be collected:\n{self.collection[-3000:].strip()}"


def import_command(modules: Iterable[str]) -> str:
    """Import from outside the repository, as a test's subprocess would."""
    return f"cd / && python -W ignore -c {shlex.quote(_IMPORT)} {shlex.join(modules)}"


def import_errors(output: str, root: str) -> dict[str, str]:
    """Read what `import_command` printed. A module must come from under `root`."""
    errors = {}
    for section in output.split("\0")[1:]:
        module, _, said = section.partition("\n")
        _, imported, place = said.rpartition("\1")
        if not imported:
            errors[module] = said.strip() or "The interpreter crashed."
        elif not place.startswith(root):
            errors[module] = f"It comes from {place.strip()}, and not from the repository."
    return errors


def collects(exit_code: int, output: str) -> bool:
    """Tell whether pytest found a test. How it lists them depends on the project's own verbosity."""
    listed = re.search(
        r"(?m)^[^\s:]+(::\S|\.py: \d+$)|^\s*<(Function|TestCaseFunction)|\b[1-9]\d* skipped", output
    )
    return exit_code in (0, 5) or bool(listed)


def unmet_requirements(metadata: str, locked: Iterable[str], python: str) -> tuple[list[str], list[str]]:
    """List what `METADATA_COMMAND`'s output requires beyond `locked`: for the project, and for its tests."""
    versions = {canonicalize_name(name): at for name, _, at in (x.partition("==") for x in locked)}
    machine = {"python_version": python, "python_full_version": f"{python}.99", "sys_platform": "linux"}
    machine |= {"platform_system": "Linux", "platform_python_implementation": "CPython"}
    own: list[str] = []
    for_tests: list[str] = []
    for section in metadata.split("\0")[1:]:
        for line in _Metadata(*section.split("\n", 1)).requires or ():
            try:
                requirement = Requirement(line)
                marker, requirement.marker = requirement.marker, None
                extras = [
                    x for x in ("", *TEST_NAMES) if not marker or marker.evaluate(machine | {"extra": x})
                ]
            except (InvalidRequirement, ValueError):
                continue
            version = versions.get(canonicalize_name(requirement.name))
            if extras and not (version and requirement.specifier.contains(version, prereleases=True)):
                (for_tests if extras[0] else own).append(str(requirement))
    return own, for_tests


class _Metadata(Distribution):
    """One file of a package's metadata, in either of the formats that the standard library reads."""

    def __init__(self, filename: str, text: str) -> None:
        self._files = {"METADATA": "Name: project\n", filename: text}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: str | PathLike[str]) -> Any:
        raise FileNotFoundError(path)


class Mender:
    """Proposes changes to the mends that led to `tried`, the likeliest first."""

    def __init__(self, repository: Repository, tried: Inferred, mends: Mends) -> None:
        self._repository, self._tried, self._mends = repository, tried, mends

    def after_failure(self, stage: Stage, output: str) -> Iterator[Mends]:
        """Propose mends for a step that failed with `output`."""
        mends = self._mends
        if stage == "toolchain":  # The channel may lack the very version that the project names.
            specs = (self._tried.recipe.toolchain or ())[1:]
            loose = [x.partition("=")[0] for x in specs if x not in COMPILERS and not x.startswith("rust=")]
            yield replace(mends, toolchain=(*mends.toolchain, *loose))
            return
        if _NO_COMPILER.search(output):
            yield self._adding(toolchain=COMPILERS, compiled=stage == "install")
        if stage == "dependencies" and re.search("file://|metadata", output):  # It may be the project's own.
            yield replace(mends, asks_backend=False)
        yield self._adding(toolchain=self._build_needs(output) + _libraries(output))
        if stage == "install":
            if missing := self._missing_packages(output):
                # An isolated build would not see them.
                yield replace(self._adding(required=missing), install="develop")
            yield from self._other_interpreters(output)
            yield replace(mends, install="develop")
            if not mends.compiled and not any(map(extensions.has_extensions, self._repository.packages)):
                yield replace(mends, install="path")
        else:
            yield from self._other_interpreters(output)

    def after_check(self, findings: Findings) -> Iterator[Mends]:
        """Propose mends for a build that ended well, but whose check found something missing."""
        errors = "\n".join(findings.import_errors.values())
        said = f"{errors}\n{findings.collection}"
        skipped = (x for x in _SKIPPED_FOR.findall(said) if self._repository.imports.is_foreign(x))
        optional = [*self._missing_packages(said), *map(self._repository.imports.requirement_for, skipped)]
        # Only what is missed outright is worth a library to build it with.
        missed = set(map(requirement_name, self._missing_packages(said)))
        unbuilt = "\n".join(
            x for line, x in findings.uninstallable.items() if requirement_name(line) in missed
        )

        def is_broken(module: str) -> bool:
            """Tell whether a module is installed and fails.

            A name such as `HAS_SCIPY` may misspell the module.
            """
            is_absent = f"No module named '{module}'" in findings.broken_optionals[module]
            return not is_absent or self._name_of(module) in map(requirement_name, self._tried.guessed)

        # An optional package may fail only because the project does, unless that is where the project fails.
        origins = {x for error in findings.import_errors.values() for x in _last_package_in(error)}
        broken = [x for x in filter(is_broken, findings.broken_optionals) if not errors or x in origins]
        yield self._adding(
            required=(
                *findings.unmet,
                *plugins_for(" ".join(re.findall(r"unrecognized arguments:.*", said))),
            ),
            optional=(
                *findings.unmet_for_tests,
                *(x for x in optional if findings.problem or not is_heavy(x)),
            ),
            toolchain=_libraries(said) + self._build_needs(unbuilt),
            left_out=tuple(map(self._name_of, broken)),
        )
        if not findings.problem:
            return
        yield from self._other_interpreters(said)
        absent = set(_NO_MODULE.findall(errors))
        if absent & self._repository.modules.keys() or "not from the repository" in errors:
            yield replace(self._mends, install="path")
        # A guess may have brought a plugin, or a version, that the tests cannot bear.
        yield self._adding(left_out=tuple(map(requirement_name, self._tried.against_skips)))

    def _adding(self, *, compiled: bool = False, **more: tuple[str, ...]) -> Mends:
        fields = {name: tuple(dict.fromkeys((*getattr(self._mends, name), *x))) for name, x in more.items()}
        return replace(self._mends, compiled=compiled or self._mends.compiled, **fields)  # type: ignore[arg-type]

    def _name_of(self, module: str) -> str:
        return requirement_name(self._repository.imports.requirement_for(module))

    def _missing_packages(self, output: str) -> tuple[str, ...]:
        imports = self._repository.imports
        modules = [x for x in _NO_MODULE.findall(output) if "." not in x]
        found = [imports.requirement_for(x) for x in modules if imports.is_foreign(x)]
        found += [distribution_of(x) for x in modules if x == "distutils"]
        named = ["".join(groups) for groups in _NO_DISTRIBUTION.findall(output) if not (found and groups[-1])]
        return (*found, *named)

    def _build_needs(self, output: str) -> tuple[str, ...]:
        complaints = "\n".join(re.findall(r"(?im)^.*(?:error|not |no such|can't|unable|please).*", output))
        names = [name for sign, name in _BUILD_NEEDS.items() if re.search(sign, complaints)]
        names = names or [x for x in _NO_HEADER.findall(output) if x != "numpy"][:1]
        libraries = (extensions.library(self._repository.main, name) for name in names)
        return (*COMPILERS, "pkg-config", *libraries) if names else ()

    def _other_interpreters(self, output: str) -> Iterator[Mends]:
        allowed = allowed_interpreters(self._repository.main)
        if (needed := _TOO_OLD_A_PYTHON.search(output)) and needed[1] in RELEASED:
            yield replace(self._mends, python=needed[1])
        if _TOO_NEW_A_PYTHON.search(output) and self._tried.python in allowed[1:]:
            yield replace(self._mends, python=allowed[allowed.index(self._tried.python) - 1])


def _last_package_in(traceback: str) -> list[str]:
    """Name the installed package in which an error was raised, if it was raised in one."""
    return re.findall(r"/site-packages/(\w+)", "".join(re.findall(r'File "([^"]*)"', traceback)[-1:]))


def _libraries(output: str) -> tuple[str, ...]:
    """Name the Debian packages of the shared libraries that could not be loaded, by Debian's own rule."""
    names = (
        _DEBIAN_LIBRARIES.get(name) or f"{name}{'-' * name[-1].isdigit()}{version}".lower().replace("_", "-")
        for name, version in _NO_LIBRARY.findall(output)
    )
    return tuple(f"debian:{name}" for name in names)
