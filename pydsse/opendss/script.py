"""Follows an OpenDSS script through the files that it includes, one model command at a time.

OpenDSS's own Redirect would also run the script's reports, which write files beside the user's.
It also fails on a file name in the wrong letter case, and recurses without end on a cycle.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from pydsse import limits
from pydsse.errors import FeederError

# These build, edit or solve the model. The other commands report, write files or start programs.
_MODEL_COMMANDS = frozenset(
    "new edit more m ~ select solve enable disable reset set open close next sample clear clearall "
    "calcvoltagebases setkvbase buildy init allocateloads makebuslist makeposseq reduce interpolate rotate "
    "reconductor setloadandgenkv setbusxy updatestorage batchedit reprocessbuses var cleanup finishtimestep "
    "remove _initsnap _solvenocontrol _samplecontrols _docontrolactions _solvedirect _solvepflow".split()
)
# What these do to the model. Estimate also writes a report.
_STAND_INS = {"estimate": "allocateloads", "solveall": "solve"}
# A quote or a bracket counts only at the start of a value.
_QUOTED = r"""(?:"[^"]*")|'[^']*'|\([^)]*\)|\[[^]]*\]|\{[^}]*\}"""
_VALUE = rf"({_QUOTED}|[^\s,]+)"
_FIRST_WORD = re.compile(r"(~|[^\s,=]+)\s*(=?)")
_ARGUMENT = re.compile(r"[\s,]*(?:\w+\s*=\s*)?" + _VALUE)
_PROPERTY = re.compile(r"([^\s,=]+\s*=\s*)?" + _VALUE + r"(\s+(?=,))?")
_FILE_KEY = re.compile(r"(.*\.)?(file|(pqc|csv|sng|dbl)[a-z]*)\s*=\s*", re.IGNORECASE)
_NAMES_A_FILE = re.compile(r"(file|pqc|csv|sng|dbl)[a-z]*\s*=")
_QUOTES = ('""', "''", "[]", "()", "{}")
# These options make a solve return before it is done, or keep a log file open after the circuit is gone.
_SESSION_OPTIONS = re.compile(
    r"\b(parallel|activeactor|cpu|recorder|querylog)\s*=\s*" + _VALUE, re.IGNORECASE
)
_DATA_PATH = re.compile(r"\bda(?:t|ta|tap|tapa|tapat|tapath)?\s*=\s*" + _VALUE, re.IGNORECASE)
_CODE = re.compile(rf"(?:[\s,=]++|{_QUOTED}|(?:[^\s,=!/]++|/(?!/))++)*+")
_MEMORY_MAPPING = re.compile(r"\bmem[a-z]*\s*=\s*" + _VALUE, re.IGNORECASE)
_ASSIGNMENT = re.compile(r"(?!command\s*=)[\w%][^\s,=]*\s*=", re.IGNORECASE)
_LARGE_COUNT = re.compile(rf"\b({'|'.join(limits.SCRIPT_COUNTS)})\s*=\s*(\d{{4,}})\b")


class Command(NamedTuple):
    verb: str  # in full, or empty for an assignment to a property
    text: str
    place: str  # the file and the line


class ScriptReader:
    """`commands` lists OpenDSS's commands in its own order, which settles abbreviations.

    Without `map_memory`, shapes are read into memory whatever the script says.
    """

    def __init__(self, commands: Sequence[str], map_memory: bool = True) -> None:
        self._map_memory = map_memory
        names = [command.lower() for command in commands]
        self._meaning = {name[:k]: name for name in reversed(names) for k in range(1, len(name))}
        self._meaning |= {name: name for name in names}
        self._variables: dict[str, str] = {}
        self._count = 0
        self._times_read: Counter[Path] = Counter()
        self.files: dict[Path, None] = {}  # those read so far, scripts and data alike

    def read(self, path: Path) -> Iterator[Command]:
        """Yields the model's commands. A Solve comes as a Set of its options, and then a bare Solve."""
        self._folder = path.parent
        self.files[path] = None
        yield from self._read(path, ())

    def _read(self, path: Path, parents: tuple[Path, ...]) -> Iterator[Command]:
        if (real := path.resolve()) in parents or len(parents) > 100:
            raise FeederError(f"{path} includes itself")
        parents += (real,)
        self._times_read[real] += 1
        limits.require(self._times_read[real], limits.SCRIPT_INCLUDES, f"or more includes of {path}")
        for number, line in _lines(path):
            place = f"{path}, line {number}"
            self._count += 1
            limits.require(self._count, limits.SCRIPT_COMMANDS, "or more commands in the script")
            first = _FIRST_WORD.match(line)
            command = None if not first or first[2] else self._meaning.get(first[1].lower())
            rest = line[first.end() :] if first else ""
            if command in ("redirect", "compile"):
                included = self._find(_argument(rest), place, (".dss",))
                before, self._folder = self._folder, included.parent
                yield from self._read(included, parents)
                self._folder = before if command == "redirect" else included.parent
            elif command in ("buscoords", "latlongcoords"):
                if found := self._resolve(_argument(rest)):  # only the map needs it
                    self.files[found] = None
                    yield Command(command, f"{command} {_quoted(str(found))}", place)
            elif command == "cd":
                self._folder = self._resolve(_argument(rest)) or self._folder
            elif command is None and not _ASSIGNMENT.match(line):
                # OpenDSS would also take a command from quotes or a variable, whichever it is.
                raise FeederError(
                    f"{place}: unknown command {line.split()[0][:60]!r}; "
                    "check its spelling, or save the script as UTF-8 if it has another encoding"
                )
            elif command in _STAND_INS:
                yield Command(_STAND_INS[command], _STAND_INS[command], place)
            elif command == "solve":
                yield Command("set", self._model_command("set", f"set {rest}", place), place)
                yield Command("solve", "solve", place)
            elif command is None or command in _MODEL_COMMANDS:
                yield Command(command or "", self._model_command(command, line, place), place)

    def _model_command(self, command: str | None, line: str, place: str) -> str:
        line = line.replace("\0", " ")  # the engine would take it for the end of the command
        if command == "var":
            self._variables |= {
                k.lower(): _unquoted(v) for k, v in re.findall(r"(@\w+)\s*=\s*" + _VALUE, line)
            }
        if command == "set":
            if moved := _DATA_PATH.search(line):
                self._folder = self._resolve(_unquoted(moved[1])) or self._folder
            line = _SESSION_OPTIONS.sub("", _DATA_PATH.sub("", line))
        if not self._map_memory:
            line = _MEMORY_MAPPING.sub("memorymapping=no", line)
        lower = line.lower()
        for name, count in _LARGE_COUNT.findall(lower):
            if float(count) > (most := limits.SCRIPT_COUNTS[name]):
                raise FeederError(f"{place}: {name} is {count[:30]}, and the limit is {most:,}")
        return self._with_absolute_paths(line, place) if _NAMES_A_FILE.search(lower) else line

    def _with_absolute_paths(self, properties: str, place: str) -> str:
        def rewritten(match: re.Match[str]) -> str:
            # This drops a space before a comma, which after a quote OpenDSS takes for an empty value.
            key, value = match[1] or "", _unquoted(match[2])
            if _FILE_KEY.fullmatch(key):
                return key + _quoted(str(self._find(value, place)))
            if value != match[2] and _NAMES_A_FILE.match(value.lower()):  # an array: mult=(file=a.csv)
                return key + _quoted(self._with_absolute_paths(value, place))
            return match[0]

        return _PROPERTY.sub(rewritten, properties)

    def _find(self, name: str, place: str, suffixes: tuple[str, ...] = ()) -> Path:
        for suffix in ("", *suffixes):
            found = self._resolve(name + suffix)
            if found and found.is_file():
                self.files[found] = None
                return found
        raise FeederError(f"{place}: there is no file {name!r} in {self._folder}")

    def _resolve(self, name: str) -> Path | None:
        """Finds a path as Windows would: with either slash, in any letter case."""
        name = re.sub(r"^@\w+", lambda match: self._variables.get(match[0].lower(), match[0]), name)
        path = self._folder
        for part in Path(PureWindowsPath(name).as_posix()).parts:
            if (path / part).exists():
                path /= part
                continue
            matches = [p for p in path.iterdir() if p.name.lower() == part.lower()] if path.is_dir() else []
            if len(matches) != 1:
                return None
            path = matches[0]
        return path if name else None


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        limits.require(path.stat().st_size, limits.SCRIPT_BYTES, f"bytes in {path}")
        text = path.read_text(encoding="utf-8-sig", errors="backslashreplace")
    except OSError as error:
        raise FeederError(f"{path} cannot be read: {error.strerror}") from error
    in_comment = False
    for number, line in enumerate(text.split("\n"), 1):
        line = line.strip(" \t\x1a\0")
        in_comment = in_comment or line.startswith("/*")
        if in_comment:
            in_comment = "*/" not in line
            continue
        if "!" in line or "//" in line:
            line = code[0].strip() if (code := _CODE.match(line)) else line
        if line:
            yield number, line


def _argument(text: str) -> str:
    match = _ARGUMENT.match(text)
    return _unquoted(match[1]) if match else ""


def _quoted(text: str) -> str:
    """OpenDSS has no escapes: a value ends at the first closing mark."""
    for opening, closing in map(tuple, _QUOTES):
        if closing not in text:
            return f"{opening}{text}{closing}"
    raise FeederError(
        f"OpenDSS cannot read the path in {text}; rename its folder without quotes and brackets"
    )


def _unquoted(value: str) -> str:
    return value[1:-1].strip() if value[0] + value[-1] in _QUOTES else value
