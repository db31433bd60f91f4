"""Gives what a project with compiled extensions needs to build, and to compile again after an edit."""

import datetime
import posixpath
import re
import shlex

from repairgym.languages.interface import COMPILERS
from repairgym.languages.python.imports import imported_by
from repairgym.languages.python.project import Project, is_auxiliary, table
from repairgym.languages.python.requirements import requirement_name
from repairgym.languages.rust import project as building
from repairgym.languages.rust.language import Rust
from repairgym.languages.rust.project import MANIFEST, Workspace, joined
from repairgym.task import Recipe

_SOURCES = ("c", "cc", "cpp", "cxx", "pyx", "rs", "f", "f90")
_INCLUDED = ("h", "hh", "hpp", "hxx", "pxd", "pxi", "tp")
_BUILD_FILES = ("setup.py", "meson.build", "CMakeLists.txt", "Cargo.toml")
_DECLARES_EXTENSION = re.compile(
    r"Extension\s*\(|cythonize\s*\(|add_extension\s*\(|cffi_modules|ext_modules\s*=\s*(?!\[\s*\]|\s)"
)
_COMPILING_BACKENDS = ("mesonpy", "scikit_build_core", "maturin")
_BUILD_IMPORTS = ("Cython", "numpy", "scipy", "pybind11", "cffi", "setuptools_rust")
_SYSTEM_SWITCH = re.compile(r"(?m)^#? ?(system_(\w+)) *= *False$")
_QUICKLY = "export CPPFLAGS='-O0 -g0 -fno-lto'"
"""Unoptimised code compiles several times faster, and an agent waits for the compiler after each edit."""
_CARGO = "export " + " ".join(f"{name}={value}" for name, value in building.ENV.items())
_BUILD_FOLDER = "/var/cache/extensions"


def has_extensions(project: Project) -> bool:
    sources = {x.rpartition(".")[2] for x in project.files if not is_auxiliary(x)}
    declared = (
        _DECLARES_EXTENSION.search(project.build_scripts)
        or {"ext-modules", "cmdclass"} & table(project.pyproject, "tool", "setuptools").keys()
        or "build" in table(project.pyproject, "tool", "poetry")
        or project.backend.startswith(_COMPILING_BACKENDS)
        or {"cython", "setuptools-rust", "pybind11"} & set(map(requirement_name, project.build_requirements))
        or ("pyx" in sources and "setup.py" in project.files)
    )
    return bool(declared) and not sources.isdisjoint(_SOURCES)


def toolchain(project: Project, date: datetime.date) -> list[str]:
    """List the conda-forge packages that compile the project."""
    specs = list(COMPILERS)
    if _uses_rust(project):
        specs += Rust().infer_recipe(Recipe(), project.files, date).toolchain or ()
    if project.backend == "mesonpy" or re.search("pkg.config", project.build_scripts):
        specs.append("pkg-config")
    switches = (name for _, text in _templates(project) for _, name in _SYSTEM_SWITCH.findall(text))
    return specs + [library(project, name) for name in switches]


def library(project: Project, name: str) -> str:
    """Give a conda-forge package, at the version that the build scripts name for it, if they do."""
    pattern = rf"""(?im)^(?=\w*version)\w*{re.escape(name)}\w* *= *["'](\d+\.[\d.]+)["']"""
    found = re.search(pattern, project.build_scripts)
    return f"{name}={found[1]}" if found else name


def build_requirements(project: Project) -> list[str]:
    """List what must be installed beside the project, since it is compiled in its own environment."""
    needs = project.build_requirements + ["Cython"] * bool(_translations(project))
    if "build-system" not in project.pyproject:
        cython = [x for x in project.files if x.endswith(".pyx") and not is_auxiliary(x)]
        used = imported_by(f"{project.build_scripts}\n{project.text(*cython).replace('cimport', 'import')}")
        needs += [x for x in _BUILD_IMPORTS if x in used or (x == "Cython" and cython)]
        if re.search(r"\bFeature\(", project.text("setup.py")):  # How optional extensions were declared.
            needs.append("setuptools<46")
    needs += {"mesonpy": ["ninja"], "scikit_build_core.build": ["cmake", "ninja"]}.get(project.backend, [])
    # Wheels are built against the oldest NumPy, to run on any. This build runs on the one beside it.
    return [re.sub(r"(?i)^(?:oldest-supported-)?(numpy|scipy)(?: *==.*|$|;.*)", r"\1", x) for x in needs]


def preparation(project: Project, date: datetime.date) -> str:
    """Give the commands that come before the project's first compilation, which have the network."""
    steps = [
        # Otherwise the build would download those libraries from their makers' sites.
        f"sed -E 's/^#? ?(system_\\w+) *= *False$/\\1 = True/' {shlex.quote(path)} "
        f"> {shlex.quote(path.removesuffix('.template'))}"
        for path, text in _templates(project)
        if _SYSTEM_SWITCH.search(text)
    ]
    if _uses_rust(project):
        workspace = Workspace(project.files)
        is_locked = joined(workspace.root, "Cargo.lock") in project.files
        vendoring = building.vendor_script(workspace, date, is_locked)
        steps += [building.PREPARE, f"(\ncd ./{shlex.quote(workspace.root)}\n{vendoring}\n)"]
    return "\n".join([*steps, _settings(project), *_translations(project), ""])


def backend_options(project: Project) -> str:
    """Give an installer's options that keep a build folder for the next compilation, and do not optimise."""
    folder = posixpath.join(_BUILD_FOLDER, project.name)
    settings = {
        "mesonpy": (f"build-dir={folder}", "setup-args=-Doptimization=0"),
        "scikit_build_core.build": (f"build-dir={folder}",),
    }.get(project.backend, ())
    return "".join(f"--config-settings {shlex.quote(x)} " for x in settings)


def rebuild_command(project: Project) -> str:
    """Give the script that compiles again if a source was edited, which a date after 2000 shows.

    Many setuptools projects carry on without an extension that does not compile. The old one would then be
    tested in its place, so each is dated 1970 first, and one that keeps that date is a failure.
    """
    patterns = (*(f"*.{suffix}" for suffix in (*_SOURCES, *_INCLUDED)), *_BUILD_FILES[1:])
    names = " -o ".join(f"-name '{pattern}'" for pattern in patterns)
    if project.backend.startswith("setuptools"):
        setup = "setup.py" if "setup.py" in project.files else "-c 'import setuptools; setuptools.setup()'"
        translating = "".join(f"{command} && " for command in _translations(project))
        compiling = f"""{translating}modules -exec touch -d @0 {{}} + &&
    python {setup} -q build_ext --inplace --force -b $work/lib -t $work/temp &&
    [ -z "$(modules ! -newermt 1971-01-01 -print)" ]"""
    elif project.backend == "mesonpy":
        compiling = f"ninja -C {shlex.quote(posixpath.join(_BUILD_FOLDER, project.name))}"
    else:
        options = f"--no-deps --no-index --no-build-isolation {backend_options(project)}"
        compiling = f"python -m pip install -q {options}--editable ."
    return f"""(
search() {{ find . -path ./.git -prune -o -path ./build -prune -o -type f "$@"; }}
edits() {{ search \\( {names} -o -path ./setup.py \\) -newermt 2000-01-03 -printf '%p %s %T@\\n' | sort; }}
modules() {{ search \\( -name '*.cpython-*.so' -o -name '*.abi3.so' \\) "$@"; }}
work=/var/tmp/rebuild$PWD
if [ "$(edits)" != "$(cat $work/edits 2>/dev/null)" ]; then
  mkdir -p $work && echo unfinished > $work/edits
  {_settings(project)}
  if {{ {compiling}; }} > $work/log 2>&1
  then edits > $work/edits
  else cat $work/log; exit 1
  fi
fi
)"""


def _translations(project: Project) -> list[str]:
    """Give a Cython command for each source that setup.py expects a developer to have translated."""
    commands = []
    for path in () if re.search(r"\bcythonize\b|\.pyx", project.build_scripts) else project.files:
        for suffix, option in ((".c", ""), (".cpp", "--cplus ")) if path.endswith(".pyx") else ():
            made = path.removesuffix(".pyx") + suffix
            if made not in project.files and re.search(
                rf"""["']{re.escape(made)}["']""", project.build_scripts
            ):
                commands.append(f"cython {option}{shlex.quote(f'./{path}')}")
    return commands


def _settings(project: Project) -> str:
    if not _uses_rust(project):
        return _QUICKLY
    return f"{_QUICKLY}; {_CARGO} MATURIN_PEP517_ARGS=--profile=dev SETUPTOOLS_RUST_CARGO_PROFILE=dev"


def _uses_rust(project: Project) -> bool:
    packaging = project.text("pyproject.toml", "setup.py")
    has_crate = any(posixpath.basename(path) == MANIFEST for path in project.files)
    return has_crate and (project.backend == "maturin" or bool(re.search("setuptools.rust", packaging)))


def _templates(project: Project) -> list[tuple[str, str]]:
    """List the templates of build settings, which a developer copies and edits."""
    return [(x, project.text(x)) for x in project.files if re.fullmatch(r"\w*setup\.cfg\.template", x)]
