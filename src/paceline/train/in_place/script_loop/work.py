"""Predicts what the script's loop will do that needs a certain rank, or the present world size."""

from __future__ import annotations

import ast
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from ...resume.loop_source import called_name, last_name
from .iterators import Position
from .site import LOCAL_RANK, MAIN, RANK, Site, inputs, operands, sources
from .statements import CHANGES, MISSING, Namespaces, Place, Scope, Statement
from .variables import Variables, is_plain

_LOGS = re.compile(
    r"p?print\w*|log(_\w+)?|debug|info|warn(ing)?|error|write(lines|rows?)?|flush|report\w*|track"
    r"|fsync|fileno|add_(scalars?|text|histogram|images?)|set_(description|postfix)\w*|refresh|close|tqdm|trange"
)
_COMPUTES = re.compile(
    r"len|int|float|str|repr|bool|round|abs|min|max|sum|mean|median|std|exp|sqrt|norm|format|join"
    r"|item|items|keys|values|get|tolist|detach|cpu|numpy|size|numel|dumps|dict|list|tuple|sorted"
    r"|range|zip|enumerate|isinstance|[gh][ea][ts]attr|argmax|eq|stack|tensor|isnan|isfinite|getpid"
    r"|time|monotonic|perf_counter|now|strftime|timedelta|synchronize|\w*memory_\w+|\w+Error"
    r"|get_(last_lr|lr|scale|rank|world_size)|is_(available|initialized)|no_grad"
    r"|exists|is_?(file|dir)|getenv|read(_text)?|loads|split|strip|Path|touch|sleep|suppress"
    r"|(named_)?(parameters|buffers)|state_dict|cat|flatten|view|reshape|clone|double|pow|square"
    r"|any|all|map|ceil|floor|divmod|md5|sha\d+|hexdigest|tobytes|encode|(starts|ends)with|lower"
    r"|\w+_ns|isoformat|total_seconds|gethostname|getppid|mkdir|makedirs"
)
_ENDS_PROCESS = ("kill", "_exit", "abort", "raise_signal", "killpg")
_CREATES = ("open", "write_text", "dump")
_KEEPS_CONTENTS = re.compile(r"'(a[bt+]*|x)'|O_APPEND|O_EXCL")
_CONSTANT_CALLS = ("Path", "join", "get_rank", "getpid")
_COLLECTIVES = re.compile(
    r"(monitored_)?barrier|all_(reduce|gather|to_all)\w*|reduce_scatter\w*|broadcast"
    r"|\w+_object(_list)?|batch_isend_irecv|i?send|i?recv|reduce|gather|scatter|new_group"
)
_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name.lower()) for name in ("Add", "Sub", "Mod", "FloorDiv")},
    **{name: getattr(operator, name.lower()) for name in ("Eq", "Lt", "Gt")},
    "Mult": operator.mul,
    "Div": operator.truediv,
    "USub": operator.neg,
    "Not": operator.not_,
    "NotEq": operator.ne,
    "LtE": operator.le,
    "GtE": operator.ge,
    "Is": operator.is_,
    "IsNot": operator.is_not,
    "In": lambda item, items: item in items,
    "NotIn": lambda item, items: item not in items,
}
_FUNCTIONS: dict[str, Any] = {"int": int, "bool": bool, "min": min, "max": max, "abs": abs}


class Forecast:
    """Runs the loop's arithmetic for one rank. MISSING stands for a value that is not known."""

    def __init__(self, site: Site, variables: Variables, namespaces: Namespaces) -> None:
        self._site, self._variables, self._namespaces = site, variables, namespaces
        self._changing = variables.changed | set(variables.places)
        self.values: dict[Place, Any] = {}
        self.rank = self.step = MISSING
        self.has_lengths = True

    def holds(self, statement: Statement) -> bool | None:
        """Returns whether the statement runs, or None if that is not known."""
        found: bool | None = True
        for test, is_true, source in statement.context.conditions:
            if (value := self.value(test, source.context.scope)) is MISSING:
                found = None
            elif bool(value) != is_true:
                return False
        return found

    def ends(self, header: Statement) -> bool:
        """Returns whether it is a `while` loop whose test is known to fail."""
        if not isinstance(header.node, ast.While):
            return False
        test = self.value(header.node.test, header.context.scope)
        return test is not MISSING and not test

    def run(self, statement: Statement, is_repeated: bool, number: Any = MISSING) -> bool | None:
        """Applies a statement's assignments. `number` is what a loop's header counts."""
        runs, scope = self.holds(statement), statement.context.scope
        if runs is not False:
            is_known = runs and not is_repeated
            stores = statement.stores.items()
            self.values.update({p: self.value(e if is_known else None, scope) for p, e in stores})
            if number is not MISSING and (place := scope.place(_counted(statement.node))):
                self.values[place] = number
        return runs

    def value(self, node: Any, scope: Scope, depth: int = 0) -> Any:
        if node is None or isinstance(node, ast.Constant):
            return node.value if node else MISSING
        if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript, ast.Call)):
            return self._look_up(node, scope, depth)
        children = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
        parts = [self.value(each, scope, depth) for each in children]
        if isinstance(node, ast.BoolOp):
            is_or = isinstance(node.op, ast.Or)
            if deciding := [each for each in parts if each is not MISSING and bool(each) == is_or]:
                return deciding[0]
        if isinstance(node, ast.IfExp) and parts[0] is not MISSING:
            return parts[1] if parts[0] else parts[2]
        if any(each is MISSING for each in parts):
            return MISSING
        try:
            if isinstance(node, ast.Compare):
                pairs = zip(node.ops, parts, parts[1:])
                return all(_OPERATORS[type(op).__name__](left, right) for op, left, right in pairs)
            if isinstance(node, (ast.Tuple, ast.List, ast.Set, ast.BoolOp)):
                return parts[-1] if isinstance(node, ast.BoolOp) else tuple(parts)
            return _OPERATORS[type(node.op).__name__](*parts)
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError):
            return MISSING

    def _look_up(self, node: Any, scope: Scope, depth: int) -> Any:
        place, name = scope.place(node), called_name(node)
        if name in _FUNCTIONS:
            parts = [self.value(each, scope, depth) for each in node.args]
            is_known = parts and all(isinstance(each, (int, float)) for each in parts)
            return _FUNCTIONS[name](*parts) if is_known and node.args[name[0] == "m" :] else MISSING
        if name in ("is_initialized", "is_available") and "dist" in ast.unparse(node):
            return True
        if name == "len" and (place := scope.place(node.args[0])):
            sized = self._constant(place)
            is_known = type(sized).__name__ in ("DataLoader", "Sampler") and self.has_lengths
            return len(sized) if is_known else MISSING
        words = [str(place.keys[-1])] if place and not name else list(operands(node))
        if any(map(RANK.fullmatch, words)):
            return self.rank
        if any(map(LOCAL_RANK.fullmatch, words)):
            size = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
            return self.rank % size if size and self.rank is not MISSING else MISSING
        if place in self.values:
            return self.values[place]
        if words[0] in self._site.rank_words:
            return self._of_rank(words[0], scope, depth)
        if not place:
            return MISSING
        owner = Place(place.root, place.keys[:-1]).get(self._namespaces)
        if words == ["step"] and type(owner).__name__ == "State":
            return self.step
        if type(owner).__module__.startswith(("torch", "tqdm")):  # such as `scheduler.last_epoch`
            return MISSING
        found = self._constant(place)
        if type(found) in (list, set):
            found = tuple(found)
        is_object = hasattr(found, "load_state_dict") and not hasattr(found, "__len__")
        return found if is_plain(found) or is_object else MISSING

    def _of_rank(self, name: str, scope: Scope, depth: int) -> Any:
        """Evaluates a name such as `is_main` from the expression that the script assigned to it."""
        words = self._site.rank_words - {name}
        given = [e for e in self._site.definitions.get(name, ()) if words & set(operands(e))]
        if not given and MAIN.fullmatch(name) and self.rank is not MISSING:
            return self.rank == 0
        found = {self.value(each, scope, depth + 1) for each in given if depth < 4}
        return found.pop() if len(found) == 1 else MISSING

    def _constant(self, place: Place) -> Any:
        is_changing = not self._changing.isdisjoint(place.prefixes())
        if is_changing or self._variables.is_registered(place, self._namespaces, dict):
            found = place.get(self._namespaces)
            return found if hasattr(found, "load_state_dict") and not is_changing else MISSING
        return place.get(self._namespaces)


class Work:
    """The statements of one site that do more than log."""

    def __init__(self, site: Site, variables: Variables, namespaces: Namespaces) -> None:
        self._site, self._variables = site, variables
        acting = {each for each in site.statements if self._acts(each, namespaces)}
        feeding = sources(site.statements, {place for each in acting for place in inputs(each)})
        self._essential = acting | feeding
        self._essential |= {c.source for each in self._essential for c in each.context.conditions}
        self._collectives = {
            each: name for each in site.statements if (name := _collective(each, namespaces))
        }
        self._own: dict[Statement, str] = {}  # the work that only some ranks do
        # A branch that ends its process, as in a test of faults, leaves no work undone.
        fatal = {e.context.conditions for e in site.training if _ends_process(e)} - {()}
        for each in filter(site.depends_on_rank, site.training):
            if each.context.conditions in fatal or self._is_rewritten(each, namespaces):
                continue
            lasting = [
                e for e in each.stores if not e.is_temporary and e not in variables.of_process
            ]
            is_bar = each.has_call("tqdm", "trange")
            if each in acting or (each in feeding and lasting and not is_bar):
                self._own[each] = f"only some ranks run the code at {each.where}"
        self._reasons = self._own | {
            each: f"the script calls {name} at {each.where}, which needs every rank"
            for each, name in self._collectives.items()
        }
        self._exits = {each for each in site.step if self._is_exit(each)}
        wanted = {*self._reasons, *self._exits, *site.headers.values()}
        tested = {p for e in wanted for c in e.context.conditions for p in c.source.reads}
        tested |= site.headers[site.loop].reads | site.headers[site.loops[0]].reads
        wanted |= sources(site.training, tested)
        self._step = [each for each in site.step if each in wanted or each.has_call("commit")]
        self._between = [
            e for e in site.training if e in wanted and site.loop not in e.context.loops
        ]
        self._deciding: set[Statement] | None = None
        # The variables that hold the world size itself. A resize sets them.
        read = {place for each in site.statements for place in each.reads} - variables.changed
        self.sizes = {each for each in read if site.holds_world_size(each, namespaces)}
        self.needs_ranks = any(each in self._reasons for each in site.training)

    def rank_work(
        self,
        forecast: Forecast,
        first: Position | None,
        batches: int,
        commits: int,
        *,
        ends: bool,
        is_past: bool,
    ) -> str:
        """`is_past` says that this rank has finished the step, so its collectives are done."""
        reasons = self._own if is_past else self._reasons
        for statement, runs in self._run_step(forecast, first, batches, commits):
            if runs is not False and statement in reasons:
                return reasons[statement]
        for each in self._between if ends else ():
            scope, loops = each.context.scope, each.context.loops
            number: Any = MISSING
            if called_name(getattr(each.node, "iter", each.node)) == "epochs":
                number = forecast.value(
                    ast.BinOp(each.node.target, ast.Add(), ast.Constant(1)), scope
                )
            is_repeated = loops[-1] not in self._site.headers
            if forecast.run(each, is_repeated, number) is not False and each in reasons:
                return reasons[each]
        return ""

    def early_end(
        self, forecast: Forecast, counters: list[Position], batches: int, commits: int = 0
    ) -> str:
        header = self._site.headers[self._site.loop]
        first = next((each for each in counters if each.kind != "islice"), None)
        is_ending = any(each.left < self._iterations(batches, 1) for each in counters)
        for statement, runs in self._run_step(forecast, first, batches, commits):
            is_ending |= statement is header and forecast.ends(header)
            is_ending |= bool(runs) and statement in self._exits
        return f"the loop at {header.where} ends with this step" if is_ending else ""

    def size_obstacle(self, forecast: Forecast, namespaces: Namespaces) -> str:
        site = self._site
        fresh = self._variables.overwritten
        for each in site.statements:
            if forecast.holds(each) is False:
                continue
            if not (name := self._collectives.get(each, "barrier")).endswith("barrier"):
                return f"the script calls {name} itself at {each.where}"
            for place in each.reads:
                if _has_distributed_sampler(place.get(namespaces)):
                    return f"`{place}` at {each.where} divides its data by the first world size"
            stored = [
                str(place)
                for place in each.reads - fresh
                if place.keys[-1] in site.size_words
                and place not in self.sizes
                and not self._says_many(place, namespaces)
                and not (place.is_temporary or callable(place.get(namespaces)))
            ]
            if stored and each in self._essential and not _is_test_for_many(each, forecast):
                return (
                    f"`{stored[0]}` at {each.where} depends on the world size at the start; "
                    "call dist.get_world_size() there"
                )
        return ""

    def _says_many(self, place: Place, namespaces: Namespaces) -> bool:
        """Returns whether it is a true flag like `distributed = size > 1`. It suits any size."""
        given = [ast.unparse(each) for each in self._site.definitions.get(place.keys[-1], ())]
        is_flag = all(re.search(r" > 1\b|^(True|False)$", each) for each in given)
        return bool(given) and is_flag and place.get(namespaces) is True

    def labels_output(self, frame: FrameType) -> bool:
        """Returns whether the step that the frame's line reads decides nothing about what runs."""
        site, line = self._site, frame.f_lineno
        found = [
            each
            for each in site.step
            if each.context.scope.code is frame.f_code and line in each.lines
        ]
        if self._deciding is None:
            tests = {each for each in site.training if _steers(each)}
            tests |= {c.source for e in tests | self._essential for c in e.context.conditions}
            self._deciding = tests | sources(site.training, {p for e in tests for p in e.reads})
        tests = {c.source for each in found for c in each.context.conditions} & self._deciding
        tests |= sources(site.training, {place for each in tests for place in each.reads})
        is_free = self._deciding.isdisjoint(found) and not any("step" in e.words for e in tests)
        return bool(found) and is_free

    def _iterations(self, batches: int, commits: int) -> int:
        """Returns how often the step's loop goes round. An inner loop may fetch the batches."""
        site = self._site
        scope = site.headers[site.loop].context.scope
        running = site.running[site.scopes.index(scope)]
        return max(1, batches if running.context.loops[-1] is site.loop else commits)

    def _run_step(
        self, forecast: Forecast, first: Position | None, batches: int, commits: int
    ) -> Iterator[tuple[Statement, bool | None]]:
        loop, count = self._site.loop, self._iterations(batches, commits)
        for at in range(count):
            has_committed = at < count - commits
            for each in self._step:
                number = first.value + at * first.stride if first and each.node is loop else MISSING
                runs = forecast.run(each, each.context.loops[-1] is not loop, number)
                if each.has_call("commit") and runs is not False and not has_committed:
                    forecast.step, has_committed = forecast.step + 1, True
                yield each, runs

    def _is_rewritten(self, statement: Statement, namespaces: Namespaces) -> bool:
        """Returns whether every step writes the same text file anew, as with a file of progress."""
        site, calls = self._site, statement.calls
        calls = [each for each in calls if not _is_harmless(each, statement, namespaces)]
        if len(calls) != 1 or statement.context.loops[-1] is not site.loop:
            return False
        name, call = called_name(calls[0]), calls[0]
        is_text = name in ("write_text", "replace", "rename") or "'w'" in ast.unparse(call)
        deciding = [call.func, *(() if name == "write_text" else call.args)]
        scoped = [(each, statement.context.scope) for each in deciding]
        of_commit = {c for e in site.step if e.has_call("commit") for c in e.context.conditions}
        conditions = set(statement.context.conditions) - of_commit
        scoped += [(each.test, each.source.context.scope) for each in conditions]
        return is_text and all(test and self._is_constant(test, scope) for test, scope in scoped)

    def _is_constant(self, node: ast.expr, scope: Scope) -> bool:
        for each in ast.walk(node):
            place = scope.place(each)
            if isinstance(each, ast.Call) and called_name(each) not in _CONSTANT_CALLS:
                return False
            if place and (place in self._variables.changed or place.is_temporary):
                return False
            if last_name(each) in ("step", "epoch"):
                return False
        return True

    def _is_exit(self, statement: Statement) -> bool:
        site, context = self._site, statement.context
        if isinstance(statement.node, ast.Return):
            return context.scope is site.headers[site.loop].context.scope
        is_break = isinstance(statement.node, ast.Break) and context.loops[-1] is site.loop
        return is_break or statement.has_call("exit")

    def _acts(self, statement: Statement, namespaces: Namespaces) -> bool:
        """Returns whether a statement does more than compute a value and log it."""
        node, variables = statement.node, self._variables
        is_control = isinstance(node, ast.Break) or node in self._site.headers
        if is_control or not all(_is_harmless(e, statement, namespaces) for e in statement.calls):
            return True
        return any(
            variables.is_registered(place, namespaces) or place.keys[-1] in ("grad", "data", "lr")
            for place in statement.stores
            if len(place.keys) > 1 or statement.stores[place] is None
        )


def _ends_process(statement: Statement) -> bool:
    return isinstance(statement.node, ast.Raise) or statement.has_call(*_ENDS_PROCESS)


def _steers(statement: Statement) -> bool:
    """Returns whether it affects what runs next, or passes a value to code that may."""
    kinds = (ast.For, ast.While, ast.Return, ast.Continue, ast.Raise, ast.Assert)
    is_shared = any(len(place.keys) > 1 and value for place, value in statement.stores.items())
    return isinstance(statement.node, kinds) or is_shared or statement.has_call("exit")


def _is_harmless(call: ast.Call, statement: Statement, namespaces: Namespaces) -> bool:
    name = called_name(call)
    if name in _CREATES:
        return _is_log_or_marker(call, statement)
    if name == "exit":  # only a failure ends some ranks and not the others
        return bool(call.args and isinstance(call.args[0], ast.Constant) and call.args[0].value)
    if CHANGES.fullmatch(name):
        place = statement.context.scope.container(getattr(call.func, "value", None))
        return bool(place) and not hasattr(place and place.get(namespaces), "load_state_dict")
    return bool(_LOGS.fullmatch(name) or _COMPUTES.fullmatch(name))


def _is_log_or_marker(call: ast.Call, statement: Statement) -> bool:
    """Returns whether the call appends to a file, or creates a file only if it does not exist."""
    text = ast.unparse(call)
    if called_name(call) == "dump":  # the call that has opened the file decides
        return text.startswith("json.")
    if called_name(call) == "open" and "'w" not in text and _KEEPS_CONTENTS.search(text):
        return True
    is_method = isinstance(call.func, ast.Attribute) and not text.startswith("os.")
    path = ast.unparse(getattr(call.func, "value") if is_method else call.args[0])  # noqa: B009
    tests = (ast.unparse(each.test) for each in statement.context.conditions if each.test)
    wanted = (f"exists({path})", f"isfile({path})", f"{path}.exists()", f"{path}.is_file()")
    return any(each in test for test in tests for each in wanted)


def _collective(statement: Statement, namespaces: Namespaces) -> str:
    for call in statement.calls:
        place = statement.context.scope.place(call.func)
        function = place.get(namespaces) if place else None
        name = called_name(call)
        origin = f"{getattr(function, '__module__', '')} {ast.unparse(call.func)}"
        if _COLLECTIVES.fullmatch(name) and re.search("dist|barrier|all_", origin):
            return name
    return ""


def _has_distributed_sampler(value: Any) -> bool:
    found: Iterable[Any] = [value]
    if isinstance(value, torch.utils.data.DataLoader):
        found = [value.sampler, getattr(value.batch_sampler, "sampler", None)]
    return any(isinstance(each, torch.utils.data.DistributedSampler) for each in found)


def _is_test_for_many(statement: Statement, forecast: Forecast) -> bool:
    """Returns whether it is `if world_size > 1` and true. Such a branch works at any size."""
    test = getattr(statement.node, "test", None)
    is_test = isinstance(test, ast.Compare) and ast.unparse(test).endswith(" > 1")
    return is_test and forecast.value(test, statement.context.scope) is True


def _counted(loop: Any) -> Any:
    """Returns the target of a `for` loop that gets the numbers."""
    if not isinstance(loop.target, ast.Tuple):
        return loop.target
    zipped = loop.iter.args if called_name(loop.iter) == "zip" else []
    counts = [called_name(each) in ("range", "count") for each in zipped] or [True]
    return next((each for each, is_number in zip(loop.target.elts, counts) if is_number), None)
