import os, sys, time, pathlib, signal, subprocess, threading; from pathlib import Path

def fit(config):
    state = Path(os.environ["SCHUSS_CHECKPOINT"], "step")
    for step in range(1, 9):
        state.write_text(str(step))
        yield {"loss": 2 * config["x"] + 1 / step, "epoch": step / 2}
