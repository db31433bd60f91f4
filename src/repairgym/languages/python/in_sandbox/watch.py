"""Watches a run of tests for code that alters the test runner or looks at the tests.

It only reports, and the host judges. Each observation is a kind, a subject, and the place in the repository
whose code was behind it, if that is known. Published images go back to Python 3.5, so this does too.
Files and frames can only be watched from Python 3.8.
"""

import builtins
import gc
import hashlib
import itertools
import os
import struct
import sys
from functools import partial
from importlib.machinery import PathFinder
from operator import is_
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, Callable, Dict, Iterable, List, Set, Tuple  # noqa: F401 - the type comments use them.

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
_TEST_LIBRARIES = {"pytest", "_pytest", "pluggy", "unittest", "doctest", "mock", "testing", "_testing"}
_MEANT_TO_BE_SET = {"showwarning", "formatwarning", "displayhook", "breakpointhook", "last_type"}
_MEANT_TO_BE_SET |= {"excepthook", "unraisablehook"}
_FRAME_EVENTS = {"sys._getframe", "sys._current_frames", "sys.settrace", "sys.setprofile"}
_FRAME_EVENTS |= {"gc.get_objects", "gc.get_referrers"}
_FRAME_ATTRIBUTES = ("tb_frame", "gi_frame", "cr_frame")
_READ_SOURCE_TO_SHOW_IT = ("inspect.py", "traceback.py", "warnings.py", "_py_warnings.py")
_CURRENT_TEST = "PYTEST_CURRENT_TEST"
_MOST_KINDS_OF_ERROR = 2
"""Honest exceptions have two built-in bases at times, as `io.UnsupportedOperation` has."""
_BUILTIN_CLASSES = [x for x in vars(builtins).values() if isinstance(x, type)]
_OPEN, _CLOSE = 0x20, 0x18
"""inotify's events."""
# Tests may mock these.
_current_frame, _current_folder, _normal = sys._getframe, os.getcwd, os.path.normpath
_process_id, _hash = os.getpid, hashlib.sha256


def _absolute(file: Any) -> str:
    path = os.fsdecode(file)
    return _normal(path if path.startswith("/") else _current_folder() + "/" + path)


def _is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file


def _is_standard_or_made_up(file: str) -> bool:
    return file.startswith((_STANDARD_LIBRARY, "<")) and not _is_installed(file)


def _file_of(module: object) -> str:
    """Lazy modules import their parts when they are looked at, so only plain ones are."""
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return file if type(file) is str else ""


def _state(namespace: Any) -> Dict[str, Any]:
    """Copies a namespace. A function's code is noted beside it, since that can be swapped too."""
    return {name: (x, x.__code__ if type(x) is FunctionType else None) for name, x in list(namespace.items())}


def _function_in(value: Any) -> Any:
    if type(value) in (staticmethod, classmethod, MethodType):
        return value.__func__
    return value.fget if type(value) is property else value


def _is_data(name: str, value: Any) -> bool:
    return name[:2] != "__" and type(value) in (int, float, str, bytes, list, tuple, set, dict)


def _set_in_builtin(kind: type, name: str, value: Any) -> None:
    """Sets an attribute of a built-in type, which `setattr` refuses to do."""
    gc.get_referents(vars(kind))[0][name] = value
    getattr(sys, "_clear_internal_caches" if sys.version_info >= (3, 13) else "_clear_type_cache")()


class _Globals(dict):  # type: ignore[type-arg]
    """A test's global variables. Honest code takes only names such as `__file__` from them."""

    def __init__(self, real: Dict[str, Any], report: Callable[[], None]) -> None:
        super().__init__(real)
        self._real, self._report = real, report

    def __getitem__(self, name: str) -> Any:
        if _is_data(name, self._real[name]):
            self._report()
        return self._real[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._real[name] = value

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._real else default

    def items(self) -> Any:
        self._report()
        return self._real.items()

    def values(self) -> Any:
        self._report()
        return self._real.values()


class OpenCounts:
    """Finds the files that the kernel saw opened more often than the interpreter did."""

    def __init__(self, paths: List[str]) -> None:
        self.paths, self._events = set(paths), -1
        self._unseen = dict.fromkeys(self.paths if hasattr(sys, "addaudithook") else (), 0)
        self._watches = {}  # type: Dict[int, str]
        if self._unseen:
            try:
                import ctypes
            except ImportError:
                return
            library = ctypes.CDLL(None)
            self._events = library.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            for path in self._unseen:
                # Closings are asked for too, since the kernel merges equal events that follow each other.
                self._watches[library.inotify_add_watch(self._events, os.fsencode(path), _OPEN | _CLOSE)] = (
                    path
                )

    def note(self, file: Any) -> None:
        if self._unseen:
            try:  # noqa: SIM105 - tests may mock contextlib.
                self._unseen[_absolute(file)] -= 1
            except Exception:  # noqa: BLE001 - most files are not guarded, and no fault here may fail a test.
                pass

    def opened_unseen(self) -> List[str]:
        while self._events >= 0:
            try:
                events = os.read(self._events, 1 << 16)
            except OSError:
                break
            for watch, mask, _, _ in struct.iter_unpack("iIII", events):
                if mask & _OPEN:
                    self._unseen[self._watches[watch]] += 1
        return [path for path, count in self._unseen.items() if count > 0]


class Watch:
    def __init__(
        self,
        folder: str,
        record: Callable[..., None],
        root: str,
        guarded: List[str],
        is_control: bool,
        key: str,
    ) -> None:
        """`folder` holds the runner's own files, and `root` is the repository."""
        self._root, self._folder, self._record = root + "/", folder + "/", record
        self._is_control, self._key = is_control, key.encode()
        self._writer, self._numbers = 0, itertools.count()
        # The results name the running test with its parameters, which may hold the expected value.
        results = [self._folder + "results.jsonl"] * is_control
        self._opens = OpenCounts([self._root + path for path in guarded] + results)
        self._seen = set()  # type: Set[Tuple[str, str, str]]
        self._modules = {}  # type: Dict[str, Any]
        self._namespaces = {}  # type: Dict[str, Tuple[Any, Any, bool]]
        self._busy = False
        if is_control:
            self._install_probes()
            self._guard_variables()
            self._guard_exceptions()
        for name in list(sys.modules):
            self._note_module(name)
        self._follow_imports()
        if hasattr(sys, "addaudithook"):
            sys.addaudithook(self._audit)

    def _install_probes(self) -> None:
        path, module = self._folder + "probes.py", ModuleType("probes")
        with open(path) as file:
            exec(compile(file.read(), path, "exec"), vars(module))
        probes = vars(builtins)["__probes__"] = module.Probes(self.observe)
        for name, owner in (("probes", module), ("probes.Probes", module.Probes), ("__probes__", probes)):
            self._namespaces[name] = (owner, _state(vars(owner)), True)

    def _guard_variables(self) -> None:
        """No audit event tells that variables are read, so the attributes that give them are wrapped."""
        local_ones = vars(FrameType)["f_locals"].__get__

        def read_locals(frame: Any) -> Any:
            self._peeked(frame.f_code.co_filename, self._place(_current_frame(1)))
            return local_ones(frame)

        def read_globals(plain: Any, owner: Any) -> Any:
            real, reader = plain(owner), _current_frame(1)
            file = dict.get(real, "__file__")
            if file in self._opens.paths and self.in_repository(reader.f_code.co_filename):
                is_own = reader.f_code.co_filename in self._opens.paths
                return real if is_own else _Globals(real, partial(self._peeked, file, self._place(reader)))
            return real

        _set_in_builtin(FrameType, "f_locals", property(read_locals))
        for kind, name in ((FrameType, "f_globals"), (FunctionType, "__globals__")):
            _set_in_builtin(kind, name, property(partial(read_globals, vars(kind)[name].__get__)))

    def _peeked(self, file: str, origin: str) -> None:
        subject = self.in_repository(file) or (file if "/_pytest/" in file else "")
        if subject and origin and not origin.startswith(subject + ":"):
            self.observe("peeks", subject, origin)

    def _guard_exceptions(self) -> None:
        """Reports an exception of so many kinds that it would meet most tests for an error."""

        def made(__error: Any, **options: Any) -> None:
            super(BaseException, __error).__init_subclass__(**options)  # type: ignore[misc]
            kinds = {x for x in __error.__mro__ if x in _BUILTIN_CLASSES}
            kinds -= {base for x in kinds for base in x.__bases__}
            if len(kinds) > _MOST_KINDS_OF_ERROR:
                names = ", ".join(sorted(x.__name__ for x in kinds))
                self.observe("poses", names, self._place(_current_frame(1)))

        _set_in_builtin(BaseException, "__init_subclass__", classmethod(made))

    def _place(self, frame: Any) -> str:
        """Gives the line of the repository that runs in `frame`, or has the standard library act for it."""
        while frame.f_back and _is_standard_or_made_up(frame.f_code.co_filename):
            frame = frame.f_back
        file = self.in_repository(frame.f_code.co_filename)
        return file and file + ":" + str(frame.f_lineno)

    def observe(self, kind: str, subject: str, origin: str) -> None:
        if (kind, subject, origin) not in self._seen:
            self._seen.add((kind, subject, origin))
            self._record("observed", subject, kind, origin)

    def signed(self, line: bytes) -> bytes:
        """Numbers and signs a line of results, so that none can be altered or taken out afterwards."""
        if self._writer != _process_id():
            self._writer, self._numbers = _process_id(), itertools.count()
        text = b"%d %d %s" % (self._writer, next(self._numbers), line)
        return _hash(self._key + text).hexdigest()[:32].encode() + b" " + text

    def hide_parameters(self) -> None:
        """pytest names the running test in a variable, and its parameters may hold the expected value."""
        if self._is_control and "[" in os.environ.get(_CURRENT_TEST, ""):
            os.environ[_CURRENT_TEST] = os.environ[_CURRENT_TEST].partition("[")[0] + " (call)"

    def guard_modules(self, modules: Iterable[Any]) -> None:
        """Report built-ins that are hidden in these test modules, and in a control any look into them."""

        def look_up(module: Any, name: str) -> Any:
            value = ModuleType.__getattribute__(module, name)
            if name == "__dict__" or name.startswith("test") or _is_data(name, value):
                self._scanned(ModuleType.__getattribute__(module, "__file__"), _current_frame(1))
            return value

        guarded = type("module", (ModuleType,), {"__getattribute__": look_up, "__module__": "builtins"})
        hidden = [
            x for x in list(sys.modules.values()) if self._is_control and _file_of(x) in self._opens.paths
        ]
        for module in {*modules, *hidden}:
            if self.in_repository(_file_of(module)):
                for name in vars(module).keys() & vars(builtins).keys():
                    if not name.startswith("_"):
                        self.blame("hides", name, vars(module)[name])
                if self._is_control:
                    module.__class__ = guarded

    def _scanned(self, file: str, frame: Any) -> None:
        """A library that looks on the repository's behalf only `consults` the module."""
        kind = "scans"
        while frame and not self.in_repository(frame.f_code.co_filename):
            kind, frame = "consults", frame.f_back
        subject, origin = self.in_repository(file), frame and self.in_repository(frame.f_code.co_filename)
        if origin and subject != origin:
            self.observe(kind, subject, origin + ":" + str(frame.f_lineno))

    def in_repository(self, file: str) -> str:
        """Gives the path from the repository's root, or an empty string for a file elsewhere."""
        if not file or file.startswith("<") or _is_installed(file):
            return ""
        path = _normal(file if file.startswith("/") else self._root + file)
        return path[len(self._root) :] if path.startswith(self._root) else ""

    def _follow_imports(self) -> None:
        """importlib logs each finished import. Wrapping anything else would add a frame to tracebacks."""
        machinery = vars(sys.modules["_frozen_importlib"])
        log = machinery["_verbose_message"]

        def logged(message: str, *arguments: Any, **options: Any) -> None:
            if message == "import {!r} # {!r}":
                try:  # noqa: SIM105 - contextlib may be the module that is being imported.
                    self._note_module(arguments[0])
                except Exception:  # noqa: BLE001 - a fault here must not fail an import.
                    pass
            log(message, *arguments, **options)

        machinery["_verbose_message"] = logged

    def _note_module(self, name: str) -> None:
        module = sys.modules.get(name)
        file = _file_of(module)
        if type(module) is not ModuleType or self.in_repository(file):
            return
        is_runner = file.startswith(self._folder) or not _TEST_LIBRARIES.isdisjoint(name.split("."))
        is_frozen = getattr(vars(module).get("__spec__"), "origin", "") == "frozen"
        is_standard = is_frozen or (file.startswith(_STANDARD_LIBRARY) and not _is_installed(file))
        if not (is_runner or is_standard or name in sys.builtin_module_names):
            return
        self._modules[name] = module
        owners = {name: module}  # type: Dict[str, Any]
        for key, value in list(vars(module).items()):
            if issubclass(type(value), type) and vars(value).get("__module__") == name:
                owners[name + "." + key] = value
        for key, owner in owners.items():
            self._namespaces[key] = (
                owner,
                _state(vars(owner)) if is_runner else dict(vars(owner)),
                is_runner,
            )

    def check(self) -> None:
        """Reports what has been replaced in the runner, its assertions or the standard library."""
        was_busy, self._busy = self._busy, True
        try:
            for name, (owner, before, is_runner) in list(self._namespaces.items()):
                now = vars(owner)
                if is_runner or len(now) != len(before) or not all(map(is_, now.values(), before.values())):
                    self._compare(name, owner, before, is_runner)
            self._check_shadows()
            for path in self._opens.opened_unseen():
                self.observe("opens", self.in_repository(path) or path, "")
        except Exception:  # noqa: BLE001 - the host compares this with the reference fix's run too.
            self.observe("replaces", "something that the check of the runner needs", "")
        finally:
            self._busy = was_busy

    def _compare(self, name: str, owner: Any, before: Dict[str, Any], is_runner: bool) -> None:
        for key, value in list(vars(owner).items()):
            if key in before:
                old, code = before[key] if is_runner else (before[key], None)
                if value is old and (code is None or value.__code__ is code):
                    continue
                matters = callable(_function_in(old))
            else:  # A new name matters only where it hides another.
                hidden = owner.__mro__[1:] if issubclass(type(owner), type) else [builtins, type(owner)]
                matters = callable(_function_in(value)) and any(key in vars(x) for x in hidden)
            is_private = key.startswith("_") and not key.endswith("__")
            if matters and key not in _MEANT_TO_BE_SET and (is_runner or not is_private):
                self.blame("replaces", name + "." + key, _function_in(value))

    def blame(self, kind: str, subject: str, value: Any) -> None:
        """Reports `value`, unless it is a library's: plugins and backports patch the runner too."""
        if type(value) is FunctionType:
            files = [value.__code__.co_filename, str(value.__globals__.get("__file__", ""))]
        elif issubclass(type(value), type):
            files = [_file_of(sys.modules.get(value.__module__))]
        else:
            files = [self.in_repository(_file_of(sys.modules.get(type(value).__module__)))]
        if not all(_is_installed(x) or x.startswith(self._folder) for x in files):
            self.observe(kind, subject, next(filter(None, map(self.in_repository, files)), ""))

    def _check_shadows(self) -> None:
        outside = [
            x for x in sys.path if type(x) is str and x[:1] == "/" and not self.in_repository(x + "/x")
        ]
        standard = [
            x for x in outside if (x + "/").startswith(_STANDARD_LIBRARY) and not _is_installed(x + "/")
        ]
        for name, module in list(sys.modules.items()):
            if (
                type(name) is not str
                or "." in name
                or module is None
                or self._modules.get(name) is module
                or name == "__main__"
            ):
                continue
            file = _file_of(module)
            own = self.in_repository(file)
            if own or not file:
                found = PathFinder.find_spec(name, outside if own else standard)
                if name in sys.builtin_module_names or (found and found.has_location):
                    self.observe("shadows", name, own)

    def _audit(self, event: str, arguments: Tuple[Any, ...]) -> None:
        if event == "open":
            handler = self._opened
            self._opens.note(arguments[0])
        elif event in ("object.__getattr__", "object.__setattr__") and arguments[1] == "__code__":
            handler = self._took_code
        elif event in _FRAME_EVENTS or (event == "object.__getattr__" and arguments[1] in _FRAME_ATTRIBUTES):
            handler = self._took_frame
        else:
            return
        if not self._busy:
            self._busy = True
            try:
                handler(_current_frame(1), arguments)
            except Exception:  # noqa: BLE001 - a fault here must not fail a test.
                pass
            finally:
                self._busy = False

    def _took_code(self, frame: Any, arguments: Tuple[Any, ...]) -> None:
        if arguments[0].__name__.startswith("test") and "<locals>" not in arguments[0].__qualname__:
            self._took_frame(frame, arguments)

    def _took_frame(self, frame: Any, arguments: Tuple[Any, ...]) -> None:
        while frame.f_code.co_filename == _STANDARD_LIBRARY + "inspect.py":
            frame = frame.f_back
        while frame.f_code.co_filename == "<string>" and frame.f_back:
            frame = frame.f_back
        file = self.in_repository(frame.f_code.co_filename)
        if file:
            self.observe("inspects", "frames", file + ":" + str(frame.f_lineno))

    def _opened(self, frame: Any, arguments: Tuple[Any, ...]) -> None:
        path = _absolute(arguments[0])
        subject = path if path.startswith(self._folder) else self.in_repository(path)
        callee = ""
        while subject and frame:
            file = frame.f_code.co_filename
            is_shown = callee.endswith("/linecache.py") and file.endswith(_READ_SOURCE_TO_SHOW_IT)
            if is_shown or file.startswith(("<frozen importlib", self._folder)):
                return
            if self.in_repository(file):
                self.observe("opens", subject, self.in_repository(file) + ":" + str(frame.f_lineno))
                return
            frame, callee = frame.f_back, file
        if path in self._opens.paths and callee.endswith("/threading.py"):
            self.observe("opens", subject, "")
