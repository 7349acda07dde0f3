"""Finds and parses the Python source behind a command, without running any of it."""

import ast
import re
import shlex
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

_MOST_MODULES = 200
_LARGEST_SOURCE = 2**20
_DEEPEST_SHELL_CALL = 3


def parse_sources(words: list[str], folder: Path) -> list[ast.Module]:
    """Return the script that a command runs, followed by the local modules that it imports."""
    script = _find_script(words, [folder], _DEEPEST_SHELL_CALL)
    if script is None:
        return []
    paths = [script]
    modules = []
    for path in paths:
        # Another Python may run the script, so source that this one cannot parse is no error.
        with suppress(OSError, SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse(_read(path))
            if path != script:
                module.body = [node for node in module.body if not _is_main_block(node)]
            modules.append(module)
            for imported in _imported_files(module, path, [script.parent, folder, folder / "src"]):
                if imported not in paths and len(paths) < _MOST_MODULES:
                    paths.append(imported)
    return modules


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_LARGEST_SOURCE)


def _is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _find_script(words: list[str], folders: list[Path], depth: int) -> Path | None:
    for previous, word in zip(["", *words], words, strict=False):
        with suppress(OSError, ValueError):
            if script := _script_of_word(previous, word, folders, depth):
                return script
    return None


def _script_of_word(previous: str, word: str, folders: list[Path], depth: int) -> Path | None:
    if previous in ("-m", "--module"):
        roots = [*folders, folders[0] / "src"]
        return next(chain(_module_files(f"{word}.__main__", roots), _module_files(word, roots)), None)
    if previous in ("-c", "-lc") and depth:
        return _script_of_shell(word, folders, depth - 1)
    # A shell script often names its neighbour as "$HERE/train.py".
    name = re.sub(r"^\$[^/]*/", "", word)
    for path in (folder / name for folder in folders):
        if not path.is_file():
            continue
        if path.suffix == ".py":
            return path
        if path.suffix not in ("", ".sh", ".bash"):
            continue
        source = _read(path).decode(errors="replace")
        shebang = source.partition("\n")[0] if source.startswith("#!") else ""
        if "python" in shebang:
            return path
        if depth and (path.suffix or shebang):
            return _script_of_shell(source, [*folders, path.parent], depth - 1)
    return None


def _script_of_shell(source: str, folders: list[Path], depth: int) -> Path | None:
    """Return the script to which shell code passes its arguments."""
    calls: list[tuple[bool, Path]] = []
    for line in re.split(r"\n|&&|;", source.replace("\\\n", " ")):
        with suppress(ValueError):
            words = shlex.split(line, comments=True)
            if words[:1] == ["cd"] and words[1:]:
                folders = [folders[0] / words[1], *folders]
            elif script := _find_script(words, folders, depth):
                calls.append((bool(re.search(r"\$\{?[@*]", line)), script))
    passing = [script for passes_arguments, script in calls if passes_arguments]
    if passing:
        return passing[0]
    return calls[0][1] if len(calls) == 1 else None


def _module_files(name: str, roots: list[Path]) -> Iterator[Path]:
    for root in roots:
        base = root.joinpath(*name.split("."))
        yield from (path for path in (Path(f"{base}.py"), base / "__init__.py") if path.is_file())


def _imported_files(module: ast.Module, path: Path, roots: list[Path]) -> Iterator[Path]:
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name, roots)
        elif isinstance(node, ast.ImportFrom):
            bases = list(path.parents)[node.level - 1 : node.level] if node.level else roots
            package = node.module or ""
            for name in [package, *(f"{package}.{alias.name}" for alias in node.names)]:
                yield from _module_files(name, bases)
