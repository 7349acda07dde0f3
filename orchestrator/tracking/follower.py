"""The process that follows the journal into MLflow, and starts over after any fault.

Its input brings what to follow and later the word to finish. Its output is news for the driver.
"""

import json
import os
import pickle
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any

_ROUND_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 5.0
_LAST_TRIES = 3


def _listen(is_finishing: threading.Event) -> None:
    with suppress(EOFError):
        while pickle.load(sys.stdin.buffer):
            is_finishing.set()
    # The driver is gone, and its successor will have a follower of its own.
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    # Ray and batch schedulers send it to every process of a job, and the driver has last records for us.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    driver = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # MLflow prints links

    def tell(**news: Any) -> None:
        driver.write(json.dumps(news) + "\n")

    target, storage, code_folder = pickle.load(sys.stdin.buffer)
    is_finishing = threading.Event()
    threading.Thread(target=_listen, args=[is_finishing], daemon=True).start()
    failures, tries_left, is_sound = 0, _LAST_TRIES, False
    while tries_left:
        try:
            from schuss.orchestrator.tracking.mirror import Mirror

            with Mirror(target, storage, code_folder, tell) as mirror:
                while True:
                    is_last = is_finishing.is_set()
                    is_level = mirror.catch_up()
                    if not is_sound:
                        failures, is_sound = 0, True
                        tell(problem=None)
                    if is_level and is_last:
                        mirror.finish()
                        os._exit(0)
                    if is_level:
                        is_finishing.wait(_ROUND_SECONDS)
        except Exception as error:
            tell(problem=target.explain(error))
            failures, is_sound = failures + 1, False
            tries_left -= is_finishing.is_set()
            pause = 0.5 if is_finishing.is_set() else min(failures, _LONGEST_PAUSE_SECONDS)
            time.sleep(pause)
    os._exit(1)


if __name__ == "__main__":
    main()
