"""Records what each statement of the repository changes, in bounded memory and time.

A statement keeps its first two states and its last. Every budget is a count, so that a trace repeats.
"""

import dis
import inspect
import os
import sys
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, Dict, List, Optional, Tuple

if TYPE_CHECKING:
    from . import trace_source, trace_values
else:
    import trace_source
    import trace_values

_STATES_OF_ONE_STATEMENT = 2000
_STATES = 20000
"""After this many, only a statement's first two are worked out."""
_STATEMENTS = 5000
_LINE_EVENTS = 1000000
_LATE_EXCEPTIONS = 200
_AWAITS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
# A frame "returns" also when it yields or raises, and only its bytecode tells which.
_SUSPENDING = {"YIELD_VALUE", "YIELD_FROM", "RESUME"}
_ENDS_ITERATION = (StopIteration, StopAsyncIteration, GeneratorExit)

Variables = trace_values.Variables


class Statement:
    def __init__(self) -> None:
        self.count = 0
        self.worked_out = 0
        self.ordinal = 0
        """Of its last state."""
        self.states: List[str] = []
        self.has_last = True


class Source:
    def __init__(self, path: str, is_entry: bool) -> None:
        self.path, self.is_entry = path, is_entry
        self.layout = trace_source.Layout(trace_source.read_source(path))
        self.statements: Dict[int, Statement] = {}
        self.spent: Dict[Optional[int], Tuple[int, Statement]] = {}
        """By line, the statements whose states are no longer worked out, with their starts."""
        self.depths: Dict[int, int] = {}
        """By a function's first line, how deep the stack was at its first call."""


class Recorder:
    def __init__(self, root: str, entry: str, focus: List[str]) -> None:
        """`entry` is the test's file or the script. It is traced whatever the focus."""
        self._root, self._entry, self._focus = root + "/", os.path.realpath(entry), focus
        self.values = trace_values.Values()
        self.sources: Dict[str, Optional[Source]] = {}
        self._wanted: Dict[Tuple[str, int, str], Optional[Source]] = {}
        self.blamed: List[Tuple[str, int]] = []
        """The frames that the entry's last exception passed through."""
        self.events = self.ordinal = self.worked_out = self.statements = self.late_exceptions = 0
        self._importing = 0

    @property
    def is_spent(self) -> bool:
        return self.events > _LINE_EVENTS

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if self._importing:
            return None
        resumed = getattr(frame.f_trace, "__self__", None)
        if isinstance(resumed, Call):
            return resumed.on_event(frame, "resume", None)
        key = (code.co_filename, code.co_firstlineno, code.co_name)
        try:
            if code.co_name == "<module>" and os.path.realpath(code.co_filename) != self._entry:
                self._importing += 1
                return self._on_import_event
            if key not in self._wanted:
                self._wanted[key] = self._source_of(frame)
            source = self._wanted[key]
            return source and Call(self, source).on_event(frame, event, argument)
        except RecursionError:  # The program's stack leaves no room for ours.
            return None

    def _on_import_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._importing -= event == "return"
        return self._on_import_event

    def _source_of(self, frame: FrameType) -> Optional[Source]:
        code = frame.f_code
        # Comprehensions, lambdas and class bodies are parts of the statements that hold them.
        is_function = code.co_flags & inspect.CO_OPTIMIZED and code.co_name.isidentifier()
        path = os.path.realpath(code.co_filename)
        is_ours = path == self._entry or (path.startswith(self._root) and "/site-packages/" not in path)
        if not (is_ours and (is_function or code.co_name == "<module>")):
            return None
        if path not in self.sources:
            try:
                self.sources[path] = Source(path.replace(self._root, "", 1), path == self._entry)
            except (OSError, SyntaxError, ValueError):
                self.sources[path] = None
        source = self.sources[path]
        if not source or not (source.is_entry or self._is_in_focus(source, code)):
            return None
        depth, caller = 0, frame.f_back
        while caller:
            depth, caller = depth + 1, caller.f_back
        source.depths[code.co_firstlineno if is_function else 0] = depth
        return source

    def _is_in_focus(self, source: Source, code: CodeType) -> bool:
        names = ["." + each.name + "." for each in source.layout.functions_at(code.co_firstlineno)[:1]]
        return bool(names) and (
            not self._focus
            or any("." + x + "." in names[0] or "/" + x + "/" in "/" + source.path + "/" for x in self._focus)
        )


class Call:
    """One frame. It holds the program's values only as text, so that none lives longer for being traced."""

    def __init__(self, recorder: Recorder, source: Source) -> None:
        self._recorder, self._source = recorder, source
        self._start = 0
        self._statement: Optional[Statement] = None
        self._before: Optional[Variables] = None
        """None while a statement runs whose state is not worked out."""
        self._raised = ""
        self._raised_at: Optional[int] = None
        self._is_quiet = self._ends_iteration = False

    def on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        recorder = self._recorder
        try:
            if event == "line":
                recorder.events += 1
                if recorder.events > _LINE_EVENTS:
                    sys.settrace(None)
                self._on_line(frame)
            elif event == "call":
                self._on_call(frame)
            elif event == "resume":
                self._is_quiet = self._is_quiet or not frame.f_code.co_flags & _AWAITS
            elif event == "exception":
                self._on_exception(frame, *argument)
            elif event == "return":
                self._on_return(frame, argument)
        except Exception:  # noqa: BLE001 - such as a full stack. It would be raised in the program.
            self._statement = None
        return self.on_event

    def _on_call(self, frame: FrameType) -> None:
        code = frame.f_code
        if code.co_name != "<module>":
            self._begin(frame, self._source.layout.statement_at(code.co_firstlineno), {})
            now = None if self._before is None else trace_values.variables_of(frame, self._recorder.values)
            count = code.co_argcount + code.co_kwonlyargcount
            count += bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
            names = [name for name in code.co_varnames[:count] if now and name in now]
            self._record(None if now is None else [(name, now[name][1]) for name in names], "CALLED")
            self._start, self._before = 0, now

    def _on_line(self, frame: FrameType) -> None:
        self._raised_at = None
        spent = self._source.spent.get(frame.f_lineno)
        if spent and self._before is None:  # Nearly all of a long run, so it does the least that it can.
            (self._start, self._statement), self._raised = spent, ""
            spent[1].has_last = False
            return
        layout = self._source.layout
        start = layout.statement_at(frame.f_lineno or self._start)
        if start != self._start or start in layout.loops:
            now = self._end(frame, []) if self._statement else self._before
            if start in layout.declarations:
                self._start, self._before = start, None
            else:
                self._begin(frame, start, now)
                if self._statement and self._before is None:
                    self._source.spent[frame.f_lineno] = (start, self._statement)
                    self._statement.has_last = False

    def _on_exception(self, frame: FrameType, kind: type, error: BaseException, traceback: Any) -> None:
        recorder = self._recorder
        self._raised_at, self._ends_iteration = frame.f_lasti, issubclass(kind, _ENDS_ITERATION)
        is_late = self._before is None and not self._ends_iteration
        recorder.late_exceptions += is_late
        is_wanted = recorder.late_exceptions < _LATE_EXCEPTIONS if is_late else self._before is not None
        self._raised = recorder.values.show(error) if is_wanted and kind is not GeneratorExit else ""
        if self._source.is_entry and not self._ends_iteration:
            recorder.blamed = []
            while traceback and len(recorder.blamed) < 200:
                code, traceback = traceback.tb_frame.f_code, traceback.tb_next
                recorder.blamed.append((code.co_filename, code.co_firstlineno))

    def _on_return(self, frame: FrameType, value: Any) -> None:
        code, show = frame.f_code, self._recorder.values.show
        at = max(frame.f_lasti, 0)
        operations = [dis.opname[x] for x in code.co_code[at : at + 4 : 2]]
        is_wanted = self._before is not None
        if operations[0].startswith("RETURN"):
            is_explicit = value is not None or self._start in self._source.layout.returns
            self._end(frame, [("__return__", show(value))] if is_wanted and is_explicit else [])
        elif self._raised_at == frame.f_lasti or not _SUSPENDING.intersection(operations):
            self._ends_iteration = False
            if self._before is None and self._raised:
                self._before = {}  # The end of a long loop: every variable is news.
            self._end(frame, [])
        elif not code.co_flags & _AWAITS:
            statement = self._statement
            self._before = self._end(frame, [("__yield__", show(value))] if is_wanted else [])
            self._statement = statement

    def _begin(self, frame: FrameType, start: int, now: Optional[Variables]) -> None:
        recorder, statements = self._recorder, self._source.statements
        if start not in statements and (recorder.statements < _STATEMENTS or self._source.is_entry):
            statements[start] = Statement()
            recorder.statements += 1
        self._start, self._statement, self._before = start, statements.get(start), None
        self._is_quiet = start in self._source.layout.headers or start in self._source.layout.loops
        most = _STATES_OF_ONE_STATEMENT if recorder.worked_out < _STATES else 2
        if self._statement and self._statement.worked_out < most:
            self._before = trace_values.variables_of(frame, self._recorder.values) if now is None else now

    def _end(self, frame: FrameType, results: List[Tuple[str, str]]) -> Optional[Variables]:
        """Record the statement that was running. Returns the variables, where they were looked at."""
        raised, self._raised = "" if self._ends_iteration else self._raised, ""
        if self._before is None or not self._statement:
            self._record(None, "")
            return None
        now = trace_values.variables_of(frame, self._recorder.values)
        results = [*results, ("__exception__", raised)] if raised else results
        self._record(
            trace_values.changes_between(self._before, now) + results, "" if self._is_quiet else "NO_CHANGE"
        )
        return now

    def _record(self, changes: Optional[List[Tuple[str, str]]], otherwise: str) -> None:
        """`changes` is None where they were not worked out."""
        recorder, statement, self._statement = self._recorder, self._statement, None
        if not statement:
            return
        if changes is None:
            statement.has_last = False
            return
        statement.worked_out += 1
        recorder.worked_out += 1
        if changes or otherwise:
            statement.count += 1
            statement.has_last, statement.ordinal = True, recorder.ordinal
            statement.states[2:] = []
            statement.states.append(f"({recorder.ordinal}) {trace_values.spelled(changes) or otherwise}")
            recorder.ordinal += 1
