"""What a reader must know about a trial before trusting its value or its checkpoint."""

from schuss.orchestrator.model.history import History
from schuss.orchestrator.model.trial import Trial
from schuss.orchestrator.wording import number


def position(history: History, progress: float) -> str:
    """Return a trial's progress in words, such as "epoch 3" or "step 200"."""
    return f"{history.progress_name} {progress if isinstance(progress, int) else number(progress)}"


def caveats(history: History, best: Trial) -> list[str]:
    """Return a sentence for each reason why the best trial's value is not simply that of the present study."""
    found = []
    if best.state == "stopped":
        stopped = f"It was stopped at {position(history, best.epochs)}"
        is_fallback = history.goal.tier(best)[1]
        found.append(
            stopped + ", and leads only because no comparable trial completed."
            if is_fallback
            else f"{stopped}."
        )
    if best.is_outdated:
        found.append("Its value is from earlier code, since no trial of the present code has given one.")
    if not (history.present_space or history.settings.search_space).encode(best.config)[1]:
        found.append("Its config lies outside the present bounds of the space.")
    return found
