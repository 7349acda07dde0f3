"""Finds private keys, and the tokens of well-known services, by their form."""

import re
from collections.abc import Iterator

# Each form has a text that it must contain, since looking for that is far faster than the pattern.
_KEY_FORMS = (
    ("hf_", r"hf_(?=[a-z]*[A-Z0-9])[A-Za-z0-9]{30,}"),  # Hugging Face
    ("gh", r"gh[pousr]_[A-Za-z0-9]{36,}"),  # GitHub
    ("github_pat_", r"github_pat_\w{40,}"),
    ("glpat-", r"glpat-[\w.-]{20,}"),  # GitLab
    ("sk-", r"sk-(?=[\w-]{0,200}?[A-Za-z0-9]{20})[\w-]{32,}"),  # OpenAI and Anthropic
    ("xox", r"xox[abprs]-[\w-]{20,}"),  # Slack
    ("hooks.slack.com/", r"hooks\.slack\.com/services/[\w/]{20,}"),
    ("IA", r"A[KS]IA[A-Z2-7]{16}\b"),  # AWS
    ("AIza", r"AIza[\w-]{35}"),  # Google
    ("dapi", r"dapi[0-9a-f]{32}"),  # Databricks
    ("eyJ", r"eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,}"),  # a JSON Web Token
    (
        "PRIVATE KEY",
        r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----[\w\s+/=\\:,.#-]{20,8000}?-----END[A-Z ]*-+",
    ),
)


def key_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each key in a text."""
    for hint, form in _KEY_FORMS:
        for match in re.finditer(form, text) if hint in text else ():
            before = text[max(0, match.start() - 2) : match.start()]
            if not before[-1:].isalnum() or before == "\\n":
                yield match.span()
