"""Reading why a build or its check failed, and what to change in the recipe for the next try.

Each rule knows a kind of failure, never a repository. A rule may propose what has been tried already.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from repairgym.languages.interface import COMPILERS
from repairgym.languages.python import extensions
from repairgym.languages.python.check import Findings
from repairgym.languages.python.imports import distribution_of, is_heavy
from repairgym.languages.python.interpreter import RELEASED, allowed_interpreters
from repairgym.languages.python.recipe import Inferred, Mends, Repository
from repairgym.languages.python.requirements import plugins_for, requirement_name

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
            """A name such as `HAS_SCIPY` gives the package, but may spell its module another way."""
            is_absent = f"No module named '{module}'" in findings.broken_optionals[module]
            return not is_absent or self._name_of(module) in map(requirement_name, self._tried.guessed)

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
            # An optional package may fail only because the project does.
            left_out=()
            if errors
            else tuple(map(self._name_of, filter(is_broken, findings.broken_optionals))),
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


def _libraries(output: str) -> tuple[str, ...]:
    """Name the Debian packages of the shared libraries that could not be loaded, by Debian's own rule."""
    names = (
        _DEBIAN_LIBRARIES.get(name) or f"{name}{'-' * name[-1].isdigit()}{version}".lower().replace("_", "-")
        for name, version in _NO_LIBRARY.findall(output)
    )
    return tuple(f"debian:{name}" for name in names)
