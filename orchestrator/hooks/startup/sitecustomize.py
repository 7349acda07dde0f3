"""Connects every Python process that a trial starts to the trial. Its folder is put on PYTHONPATH."""

import contextlib
import os
import sys

_FOLDER = os.path.dirname(__file__)  # noqa: PTH120
sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]

# This file hides the interpreter's own module of the same name.
_this = sys.modules.pop("sitecustomize")
with contextlib.suppress(ImportError):
    import sitecustomize  # noqa: F401
sys.modules.setdefault("sitecustomize", _this)

with contextlib.suppress(ImportError, SyntaxError):  # another interpreter, in which Schuss is not installed
    from schuss.orchestrator.hooks.installation import join_trial

    join_trial()
