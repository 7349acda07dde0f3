"""Reads git's ignore rules: `.gitignore` files, a repository's `info/exclude`, and the user's global file."""

import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pathspec import GitIgnoreSpec


@dataclass(frozen=True)
class IgnoreRules:
    """The rules that hold in one folder. They also hold where there is no repository, or no git."""

    files: tuple[tuple[Path, GitIgnoreSpec], ...] = ()  # each with the folder that its paths start at
    ignores_case: bool = False

    @classmethod
    def above(cls, folder: Path) -> "IgnoreRules":
        """Return the rules that a folder inherits, but for any file of rules that ignores all of it."""
        top = next((above for above in (folder, *folder.parents) if (above / ".git").exists()), folder)
        rules = cls(ignores_case=_git(folder, "config", "--bool", "core.ignoreCase") == "true")
        default = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git", "ignore")
        rules = rules._with(top, top / (_git(folder, "config", "--path", "core.excludesFile") or default))
        for above in reversed(folder.parents):
            rules = rules.within(above) if above.is_relative_to(top) else rules
        if not rules.ignores(f"{folder}/"):
            return rules
        kept = (each for each in rules.files if not replace(rules, files=(each,)).ignores(f"{folder}/"))
        return replace(rules, files=tuple(kept))

    def within(self, folder: Path) -> "IgnoreRules":
        """Return these rules together with a folder's own."""
        rules = self
        if (folder / ".git").exists():  # in a worktree or a submodule, this is a file that leads elsewhere
            path = _git(folder, "rev-parse", "--git-path", "info/exclude") or ".git/info/exclude"
            rules = rules._with(folder, folder / path)
        return rules._with(folder, folder / ".gitignore")

    def ignores(self, path: str) -> bool:
        """Return whether git ignores a path. The path of a folder must end in a slash."""
        for base, spec in reversed(self.files):  # the nearest file that matches wins
            name = path.removeprefix(str(base)).lstrip("/")
            is_ignored = (
                spec.check_file(name.lower() if self.ignores_case else name).include if name else None
            )
            if is_ignored is not None:
                return is_ignored
        return False

    def _with(self, base: Path, file: Path) -> "IgnoreRules":
        try:
            text = file.read_text("utf-8-sig", "replace") if file.is_file() else ""
        except OSError:
            return self
        lines = filter(_is_valid, (text.lower() if self.ignores_case else text).splitlines())
        return replace(self, files=(*self.files, (base, GitIgnoreSpec.from_lines(lines)))) if text else self


def _is_valid(line: str) -> bool:
    """Return whether a line can be read as a pattern. To git, any other line matches nothing."""
    with suppress(ValueError):
        GitIgnoreSpec.from_lines([line])
        return True
    return False


def _git(folder: Path, *words: str) -> str:
    """Return what a git command prints, or nothing if it fails."""
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        done = subprocess.run(["git", *words], cwd=folder, capture_output=True, text=True, check=True)
        return done.stdout.rstrip("\n")
    return ""
