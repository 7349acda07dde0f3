"""Trials that several tests run."""

# Keeps a checkpoint, notes each epoch that it really trains, and from trial 2 on waits at epoch 3
# while a file named `hold` is in the folder NOTES.
RESUMABLE = """
    import os, pathlib, time

    def fit(config):
        number = int(os.environ["SCHUSS_TRIAL"])
        notes = pathlib.Path(os.environ.get("NOTES") or os.environ["SCHUSS_FOLDER"])
        state = pathlib.Path(os.environ["SCHUSS_CHECKPOINT"], "epoch")
        for epoch in range(int(state.read_text()) + 1 if state.exists() else 1, 5):
            while number >= 2 and epoch == 3 and (notes / "hold").exists():
                time.sleep(0.05)
            with (notes / "trained").open("a") as file:
                file.write(f"{number} {epoch}\\n")
            state.write_text(str(epoch))
            pathlib.Path(os.environ["SCHUSS_ARTIFACTS"], f"epoch-{epoch}").write_text("kept")
            yield {"loss": (config["x"] - 0.3) ** 2 + 1 / epoch}
"""


def held(workspace):
    """The trials that wait, once the journal has their two epochs."""
    return [
        trial for trial in workspace.history().unfinished.values() if trial.number >= 2 and trial.epochs == 2
    ]


def assert_each_epoch_was_trained_once(notes, trials):
    expected = [f"{number} {epoch}" for number in range(trials) for epoch in range(1, 5)]
    assert sorted((notes / "trained").read_text().splitlines()) == sorted(expected)
