"""What a function's bytecode may write to, call and read, as paths from its variables."""

import collections
import dis
import functools
import inspect
import itertools
import math
import types
from typing import Any, NamedTuple

_SETTERS = ("__setattr__", "register_buffer", "register_parameter", "add_module")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_IDLE = ("NOP", "RESUME", "KW_NAMES", "PRECALL", "EXTENDED_ARG", "MAKE_CELL", "COPY_FREE_VARS")
_ONLY_POPS = ("POP_", "JUMP", "STORE_", "DELETE_", "NOT_TAKEN", "END_FOR", "LIST_", "DICT_")
_ONLY_PUSHES = ("LOAD_", "BUILD_", "PUSH_NULL")
_LEAVES = ("RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_CARRIES = ("LOAD_", "BUILD_TUPLE", "BUILD_LIST", "BUILD_SLICE", "PUSH_NULL", *_IDLE)


class Constant(NamedTuple):
    value: Any


class Path(NamedTuple):
    """An expression such as self.stats["calls"]."""

    # "global", "local", "free", or "" if the expression starts with something else.
    scope: str
    root: str
    # (".", name), or ("[", a Constant, a Path, or None for any other key).
    steps: tuple[tuple[str, Any], ...] = ()

    def then(self, kind: str, key: Any) -> "Path":
        return Path(self.scope, self.root, (*self.steps, (kind, key)))

    @property
    def owner(self) -> "Path":
        return Path(self.scope, self.root, self.steps[:-1])

    @property
    def names(self) -> set[Any]:
        """Its last name or, for an item, those of the containers through which it can be read."""
        if self.steps and self.steps[-1][0] == "[":
            return self.owner.names
        return {self.steps[-1][1] if self.steps else self.root}

    def __str__(self) -> str:
        parts = (f".{key}" if kind == "." else "[...]" for kind, key in self.steps)
        return (self.root or "(...)") + "".join(parts)


class _Sum(NamedTuple):
    path: Path
    # Infinite if it is not a constant.
    number: float


class Site(NamedTuple):
    # "store" to the path; "update" it, as += may; "advance" it, if it is an iterator; or "call" it.
    action: str
    path: Path
    line: int
    # For a store of the form path = path + number.
    increment: float | None = None


class Summary(NamedTuple):
    sites: tuple[Site, ...]
    # The names, and ("[", key) for the items, whose values it uses other than to add to them.
    reads: frozenset[Any]
    # The local variables that get their values only once it runs.
    assigned: frozenset[str]


def summarise(code: types.CodeType) -> Summary:
    return _Reader(code).read()


class _Reader:
    """Runs the bytecode on a stack of expressions, where None is one that it does not follow."""

    def __init__(self, code: types.CodeType) -> None:
        self._code = code
        self._instructions = list(dis.get_instructions(code))
        self._stores = collections.Counter(
            name
            for item in self._instructions
            for op, name in _simple_forms(item)
            if op in ("STORE_FAST", "STORE_DEREF") and name not in code.co_freevars
        )
        variadic = (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS)
        count = code.co_argcount + code.co_kwonlyargcount
        count += sum(bool(code.co_flags & flag) for flag in variadic)
        self._arguments = code.co_varnames[:count]
        self._aliases: dict[str, Path] = {}
        self._stack: list[Any] = []
        self._sites: list[Site] = []
        self._reads: set[Any] = set()
        self._keywords: tuple[str, ...] = ()
        self._line = code.co_firstlineno

    def read(self) -> Summary:
        arriving: dict[int, list[list[Any]]] = collections.defaultdict(list)
        falls_through = True
        for item in self._instructions:
            self._line = getattr(item.positions, "lineno", None) or self._line
            self._merge(arriving.pop(item.offset, []) + [self._stack] * falls_through)
            if item.opcode in dis.hasjrel:
                before = list(self._stack)
                self._generic(item.opname, dis.stack_effect(item.opcode, item.arg, jump=True))
                arriving[item.argval].append(self._stack)
                self._stack = before
            for op, argument in _simple_forms(item):
                self._step(op, argument, item)
            falls_through = not item.opname.startswith(_LEAVES)
        sites = tuple(dict.fromkeys(self._sites))
        return Summary(sites, frozenset(self._reads), frozenset(self._stores))

    def _merge(self, stacks: list[list[Any]]) -> None:
        self._stack = []
        for column in itertools.zip_longest(*map(reversed, stacks)):
            agreed = all(value == column[0] for value in column)
            self._stack.insert(0, column[0] if agreed else None)
            self._use(*() if agreed else column)

    def _take(self, count: int) -> list[Any]:
        return [self._stack.pop() if self._stack else None for _ in range(count)][::-1]

    def _use(self, *values: Any) -> None:
        for value in values:
            if isinstance(value, _Sum):
                self._use(value.path)
            elif isinstance(value, Path):
                key = value.steps[-1][1] if value.steps else None
                if not isinstance(key, Constant):
                    self._reads |= value.names
                elif value.names != {"shape"}:
                    self._reads.add(("[", key.value))
            elif isinstance(value, Constant) and isinstance(value.value, str):
                self._reads.add(value.value)

    def _note(self, action: str, path: Any, value: Any = None) -> None:
        is_count = isinstance(value, _Sum) and value.path == path
        self._use(None if is_count else value)
        if isinstance(path, Path) and (path.scope or action in ("store", "call")):
            self._sites.append(Site(action, path, self._line, value.number if is_count else None))

    def _step(self, op: str, name: Any, item: dis.Instruction) -> None:
        effect = dis.stack_effect(item.opcode, item.arg, jump=False)
        free = name in self._code.co_freevars if isinstance(name, str) else False
        if op in ("LOAD_FAST", "LOAD_DEREF"):
            self._stack.append(self._aliases.get(name) or Path("free" if free else "local", name))
        elif op in ("LOAD_GLOBAL", "LOAD_NAME"):
            self._stack += [Path("global", name), None][:effect]
        elif op in ("LOAD_CONST", "LOAD_SMALL_INT"):
            is_plain = isinstance(name, str | int | float | tuple)
            self._stack.append(Constant(name) if is_plain else None)
        elif op in ("LOAD_ATTR", "LOAD_METHOD"):
            self._stack += [self._member(self._take(1)[0], ".", name), None][: 1 + effect]
        elif op == "STORE_FAST":
            (value,) = self._take(1)
            if isinstance(value, Path) and self._stores[name] == 1 and name not in self._arguments:
                self._aliases[name] = value
            else:
                self._use(value)
        elif op in ("STORE_GLOBAL", "DELETE_GLOBAL") or (free and op == "STORE_DEREF"):
            scope = "free" if op == "STORE_DEREF" else "global"
            self._note("store", Path(scope, name), *self._take(-effect))
        elif op in ("STORE_ATTR", "DELETE_ATTR"):
            *value, owner = self._take(-effect)
            self._note("store", self._member(owner, ".", name), *value)
        elif op in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            *value, owner, key = self._take(-effect)
            self._note("store", self._item(owner, key), *value)
        elif op == "STORE_SLICE":
            value, owner, *bounds = self._take(4)
            self._use(*bounds)
            self._note("store", self._item(owner, None), value)
        elif op == "BINARY_SUBSCR" or (op == "BINARY_OP" and item.argrepr == "[]"):
            self._stack.append(self._item(*self._take(2)))
        elif op == "BINARY_OP":
            self._stack.append(self._arithmetic(item.argrepr, *self._take(2)))
        elif op in ("COPY", "SWAP"):
            top = self._take(name)
            self._stack += [*top, top[0]] if op == "COPY" else [top[-1], *top[1:-1], top[0]]
        elif op in _CALLS:
            taken = self._take(name + 2 if op == "CALL" else 1 - effect)
            self._stack.append(self._call(op, taken[0] or taken[1], taken[2:]))
        elif op == "KW_NAMES":
            self._keywords = self._code.co_consts[item.arg or 0]
        elif op not in _IDLE:
            if op == "GET_ITER" and self._stack:
                self._note("advance", self._stack[-1])
            self._generic(op, effect)

    def _generic(self, op: str, effect: int) -> None:
        is_push = op.startswith(_ONLY_PUSHES) and effect > 0
        popped = 0 if is_push else -effect if op.startswith(_ONLY_POPS) else max(1, 1 - effect)
        self._use(*self._take(popped))
        self._stack += [None] * (popped + effect)

    def _member(self, owner: Any, kind: str, key: Any) -> Path:
        if not isinstance(owner, Path):
            self._use(owner)
            owner = Path("", "")
        return owner.then(kind, key)

    def _item(self, owner: Any, key: Any) -> Path:
        if not isinstance(key, Constant):
            self._use(key)
        return self._member(owner, "[", None if isinstance(key, _Sum) else key)

    def _arithmetic(self, symbol: str, left: Any, right: Any) -> _Sum | None:
        if symbol.endswith("="):
            self._note("update", left)
        number = right.value if isinstance(right, Constant) else None
        if symbol[0] in "+-" and isinstance(left, Path) and isinstance(number, int | float):
            return _Sum(left, number if symbol[0] == "+" else -number)
        if symbol == "+=" and isinstance(left, Path):
            self._use(right)
            return _Sum(left, math.inf)
        self._use(left, right)
        return None

    def _call(self, op: str, callee: Any, args: list[Any]) -> Path | None:
        keywords, self._keywords = args.pop().value if op == "CALL_KW" else self._keywords, ()
        if not isinstance(callee, Path):
            self._use(callee, *args)
            return None
        builtin = callee.root if callee.scope == "global" and not callee.steps else None
        name = args[1].value if len(args) > 1 and isinstance(args[1], Constant) else None
        if builtin == "getattr" and name:
            self._use(*args[2:])
            return self._member(args[0], ".", name)
        if builtin == "type" and len(args) == 1:
            return self._member(args[0], ".", "__class__")
        if callee.steps[-1:] == ((".", "get"),) and args and isinstance(args[0], Constant):
            self._use(*args[1:])
            self._note("call", callee)
            return callee.owner.then("[", args[0])
        method = callee.steps[-1][1] if callee.scope and callee.steps else None
        if method in _SETTERS and callee.root != "object":
            args = [callee.owner, *args]
            name = args[1].value if len(args) > 1 and isinstance(args[1], Constant) else None
        if (builtin in ("setattr", "delattr") or method in _SETTERS) and args:
            target = self._member(args[0], ".", name) if name else Path("", "")
            self._note("store", target, *args[2:3])
            return None
        if builtin in ("next", "zip", "enumerate", "iter"):
            for arg in args:
                self._note("advance", arg)
        if "out" in keywords:
            self._note("update", args[keywords.index("out") - len(keywords)])
        self._note("call", callee)
        self._use(callee, callee.owner if callee.steps else None, *args)
        return None


def _simple_forms(item: dis.Instruction) -> list[tuple[str, Any]]:
    """From Python 3.13, one instruction may load or store two variables."""
    op = item.opname.replace("_BORROW", "").replace("FAST_CHECK", "FAST")
    if op.count("_FAST") == 2:
        first, second, _ = op.split("_FAST")
        return [(f"{first}_FAST", item.argval[0]), (f"{second[1:]}_FAST", item.argval[1])]
    return [(op, item.argval)]


@functools.lru_cache(maxsize=1024)
def goes_straight(code: types.CodeType, maker: int, taker: int) -> bool:
    """Whether only the instruction at `taker` sees the result of the call at `maker`.

    It may wait on the stack, or in a variable that nothing else uses.
    """
    items = list(dis.get_instructions(code))

    def index_of(offset: int) -> int:
        index = sum(item.offset <= offset for item in items) - 1
        # Python 3.11 may make a call from the instruction before it.
        return index + (items[index].opname == "PRECALL")

    start, stop = index_of(maker), index_of(taker)
    if start >= stop or items[start].opname != "CALL":
        return False
    op, name = _simple_forms(items[start + 1])[0]
    if op == "STORE_FAST":
        uses = [
            index
            for index, item in enumerate(items)
            for op, argument in _simple_forms(item)
            if "FAST" in op and argument == name
        ]
        if len(uses) != 2 or not start < uses[1] < stop:
            return False
        start = uses[1]
    above = 0
    for item in items[start + 1 : stop]:
        is_applied = not above and item.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if is_applied or not item.opname.startswith(_CARRIES):
            return False
        if item.opname != "PRECALL":
            above = max(0, above + dis.stack_effect(item.opcode, item.arg))
    last = items[stop]
    operands = {"CALL": last.argval, "CALL_KW": last.argval, "BINARY_OP": 2, "BINARY_SUBSCR": 2}
    return above - (last.opname == "CALL_KW") < operands.get(last.opname, 0)
