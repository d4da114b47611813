"""Runs a task's tests in one process and the solution in another, so the solution has no say in the verdict.

Standard input holds texts, each after its length: the preamble, the entry point, the solution, the set-up and
the tests. All but the first are read after the fork, so the solution's memory never holds a test. Standard
output gets `R` before the solution starts, `1` or `0` for each test, and `U` if no test called the solution.

Only plain values cross between the two. Any other object stays in the solution's process, behind a handle
that equals nothing else. It imports next to nothing, because this start-up is most of the cost of a check.
"""

import builtins
import posix
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import CodeType
    from typing import Any

LENGTH_DIGITS = 12
COLLECTIONS: "dict[str, Any]" = {"l": list, "t": tuple, "e": set, "z": frozenset}
# Exact numbers from the standard library, which are sent as text.
NUMBERS = {"Fraction": "fractions", "Decimal": "decimal"}


def read(source: int, size: int) -> bytes:
    parts = []
    while size > 0:
        parts.append(posix.read(source, min(size, 1 << 16)))
        if not parts[-1]:
            raise EOFError
        size -= len(parts[-1])
    return b"".join(parts)


def receive(source: int) -> str:
    return read(source, int(read(source, LENGTH_DIGITS))).decode()


def send(target: int, text: str) -> None:
    data = text.encode()
    rest = memoryview(b"%0*d%b" % (LENGTH_DIGITS, len(data), data))
    while rest:
        rest = rest[posix.write(target, rest) :]


def encode(value: "Any", handle: "Callable[[Any], int]") -> str:
    if value is None or value is True or value is False:
        return str(value)[0]
    if isinstance(value, int):
        return f"i{int(value):x}"
    if isinstance(value, float):
        return "f" + float.hex(value)
    if isinstance(value, complex):
        return f"c{complex(value)}"
    if isinstance(value, str):
        return "s" + value.encode("utf-8", "surrogatepass").hex()
    if isinstance(value, (bytes, bytearray)):
        return "b" + value.hex()
    if isinstance(value, range):
        return "r " + encode([value.start, value.stop, value.step], handle)
    if isinstance(value, dict):
        return "d " + encode(list(value.items()), handle)
    for tag, kind in COLLECTIONS.items():
        if isinstance(value, kind):
            return " ".join([f"{tag}{len(value)}", *[encode(member, handle) for member in value]])
    kind = type(value)
    if NUMBERS.get(kind.__name__) == kind.__module__:
        return f"n{kind.__name__}:{value}"
    if kind.__module__ == "numpy" and hasattr(value, "tolist"):
        return ("a " if value.ndim else "") + encode(value.tolist(), handle)
    return f"o{handle(value)}"


def decode(words: "Iterator[str]", resolve: "Callable[[int], Any]") -> "Any":
    word = next(words)
    tag, rest = word[0], word[1:]
    if tag in "NTF":
        return {"N": None, "T": True, "F": False}[tag]
    if tag == "i":
        return int(rest, 16)
    if tag == "f":
        return float.fromhex(rest)
    if tag == "c":
        return complex(rest)
    if tag == "s":
        return bytes.fromhex(rest).decode("utf-8", "surrogatepass")
    if tag == "b":
        return bytes.fromhex(rest)
    if tag == "r":
        return range(*decode(words, resolve))
    if tag == "d":
        return dict(decode(words, resolve))
    if tag == "n":
        name, text = rest.split(":")
        return getattr(__import__(NUMBERS[name]), name)(text)
    if tag == "a":
        return __import__("numpy").array(decode(words, resolve))
    if tag == "o":
        return resolve(int(rest))
    return COLLECTIONS[tag]([decode(words, resolve) for _ in range(int(rest))])


def serve(requests: int, replies: int, names: "dict[str, Any]") -> None:
    """The solution's process. Nothing that it does is trusted."""
    objects: list[Any] = []
    known: dict[int, int] = {}

    def handle(value: "Any") -> int:
        if known.setdefault(id(value), len(objects)) == len(objects):
            objects.append(value)
        return known[id(value)]

    def find(name: str) -> "Any":
        return names[name] if name in names else getattr(names["Solution"](), name)

    exec(receive(requests), names)
    send(replies, "")
    while True:
        target, operation, arguments, keywords = decode(iter(receive(requests).split()), objects.__getitem__)
        try:
            if operation == "call":
                result = (find(target) if isinstance(target, str) else target)(*arguments, **keywords)
            else:
                result = getattr(builtins, operation)(target, *arguments)
            # A function that returns nothing may have changed its arguments instead.
            reply = encode((None, result, arguments if result is None else ()), handle)
        except Exception as error:
            kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            reply = encode((kind.__name__, str(error), ()), handle)
        send(replies, reply)


class Solution:
    """The tests' line to the solution's process."""

    def __init__(self, requests: int, replies: int) -> None:
        self.requests, self.replies = requests, replies
        self.calls = 0
        self.remotes: dict[int, Remote] = {}

    def start(self, source: str) -> None:
        try:
            send(self.requests, source)
            receive(self.replies)
        except Exception:
            posix._exit(0)

    def handle(self, value: "Any") -> int:
        if not isinstance(value, Remote):
            raise TypeError(f"a test cannot pass a {type(value).__name__} to the solution, only plain values")
        return int(vars(value)["handle"])

    def resolve(self, handle: int) -> "Remote":
        return self.remotes.setdefault(handle, Remote(self, handle))

    def ask(self, target: "Any", operation: str, /, *arguments: "Any", **keywords: "Any") -> "Any":
        request = encode((target, operation, arguments, keywords), self.handle)
        self.calls += 1
        try:
            send(self.requests, request)
            error, result, changed = decode(iter(receive(self.replies).split()), self.resolve)
        except Exception:
            # It has gone or talks nonsense. No test may catch that and pass.
            posix._exit(0)
        if error is not None:
            kind = getattr(builtins, error, None)
            raise (kind if isinstance(kind, type) and issubclass(kind, Exception) else RuntimeError)(result)
        for old, new in zip(arguments, changed if result is None else ()):
            if type(old) is type(new) and type(old) in (list, dict, set):
                old.clear()
                (old.extend if type(old) is list else old.update)(new)
        return result


class Remote:
    """An object of the solution's. Comparison and arithmetic are never forwarded to it."""

    def __init__(self, solution: Solution, handle: int) -> None:
        vars(self).update(ask=solution.ask, handle=handle)

    def __getattr__(self, name: str) -> "Any":
        if name.startswith("__"):
            raise AttributeError(name)
        return self.ask(self, "getattr", name)

    def __setattr__(self, name: str, value: "Any") -> None:
        self.ask(self, "setattr", name, value)

    def __call__(self, /, *arguments: "Any", **keywords: "Any") -> "Any":
        return self.ask(self, "call", *arguments, **keywords)

    def __bool__(self) -> "Any":
        return self.ask(self, "bool")

    def __len__(self) -> "Any":
        return self.ask(self, "len")

    def __getitem__(self, key: "Any") -> "Any":
        return self.ask(self, "getattr", "__getitem__")(key)

    def __iter__(self) -> "Any":
        return self.ask(self, "iter")

    def __next__(self) -> "Any":
        return self.ask(self, "next")


class Name:
    """A name that the tests use and do not define: a function of the solution's, or a standard module.

    Its attributes never come from the solution, which could otherwise supply its own `math.isclose`.
    """

    def __init__(self, solution: Solution, name: str) -> None:
        self.__solution, self.__name__ = solution, name

    def __call__(self, /, *arguments: "Any", **keywords: "Any") -> "Any":
        return self.__solution.ask(self.__name__, "call", *arguments, **keywords)

    def __getattr__(self, attribute: str) -> "Any":
        if self.__name__ not in sys.stdlib_module_names:
            raise AttributeError(f"the tests must define or import `{self.__name__}`")
        return getattr(__import__(self.__name__), attribute)


def names_in(code: "CodeType") -> "Iterator[str]":
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, type(code)):
            yield from names_in(constant)


def judge(solution: Solution, verdicts: int, names: "dict[str, Any]") -> None:
    entry_point, source, setup, count = [receive(0) for _ in range(4)]
    start, *tests = [compile(text, "test", "exec") for text in [setup, *map(receive, [0] * int(count))]]
    posix.close(0)
    for name in {name for code in [start, *tests] for name in names_in(code)}:
        if name == entry_point or not (name in names or hasattr(builtins, name)):
            names[name] = Name(solution, name)

    posix.write(verdicts, b"R")
    solution.start(source)
    problem = "the tests never call the solution"
    try:
        exec(start, names)
    except BaseException as error:
        problem, tests = f"the tests failed before they called the solution: {error!r}", []
    for test in tests:
        try:
            exec(test, names)
            posix.write(verdicts, b"1")
        except BaseException as error:
            problem = f"the tests failed before they called the solution: {error!r}"
            posix.write(verdicts, b"0")
    if not solution.calls:
        posix.write(verdicts, b"U")
        posix.write(2, f"\n{problem}\n".encode())


def main() -> None:
    verdicts, nowhere = posix.dup(1), posix.open("/dev/null", posix.O_RDWR)
    posix.dup2(nowhere, 1)
    vars(builtins).update(exit=sys.exit, quit=sys.exit)
    # The preamble is the task's own code, with the imports and helpers that both sides need.
    names: dict[str, Any] = {"__name__": "solution"}
    preamble = receive(0)
    try:
        code = compile(preamble, "prompt", "exec")
    except SyntaxError:
        code = compile(preamble + "\n    pass", "prompt", "exec")
    exec(code, names)

    (their_requests, requests), (replies, their_replies) = posix.pipe(), posix.pipe()
    if posix.fork() == 0:
        try:
            for descriptor in (verdicts, requests, replies):
                posix.close(descriptor)
            for descriptor in (0, 2):
                posix.dup2(nowhere, descriptor)
            serve(their_requests, their_replies, names)
        finally:
            posix._exit(0)
    for descriptor in (their_requests, their_replies):
        posix.close(descriptor)
    judge(Solution(requests, replies), verdicts, names)
    posix._exit(0)


if __name__ == "__main__":
    main()
