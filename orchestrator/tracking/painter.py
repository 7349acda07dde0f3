"""A process that draws a journal once, and writes the `Drawing` to its output: `painter JOURNAL NICENESS`."""

import io
import os
import pickle
import sys
import time
from pathlib import Path


def main(journal: Path, niceness: int) -> None:
    os.nice(niceness)  # before the imports, which are half of the work
    from schuss.orchestrator.model.history import History
    from schuss.orchestrator.review import report, tables
    from schuss.orchestrator.review.advice import advise
    from schuss.orchestrator.review.analysis import Analysis
    from schuss.orchestrator.review.report import pictures
    from schuss.orchestrator.storage.journal import JournalReader
    from schuss.orchestrator.tracking.description import REPORT, Drawing

    history = History()
    for record in JournalReader(journal).read():
        history.apply(record)
    analysis, drawing = Analysis(history), Drawing(len(history.trials) - len(history.unfinished))
    advice, drawn = advise(analysis), list(pictures(analysis))
    drawing.advice = [(each.headline, f"{each.explanation} {each.option}") for each in advice]
    for picture in drawn:
        path = f"pictures/{picture.name}.svg"
        drawing.titles[path], drawing.files[path] = picture.title, picture.svg
    drawing.files[REPORT] = report.render_page(analysis, advice, drawn, is_running=True).encode()
    if len(history.objectives) > 1:
        tables.write_csv(tables.flat_rows(history, history.front()), front := io.StringIO())
        drawing.files["pareto_front.csv"] = front.getvalue().encode()
    drawing.cpu_seconds = time.process_time()
    sys.stdout.buffer.write(pickle.dumps(drawing))
    sys.stdout.flush()
    os._exit(0)  # the end of a study may be waiting, and freeing the figures takes time


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
