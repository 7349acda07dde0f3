# An unchanged Lightning script. Needs `pip install lightning`.
command: python lightning_script.py
metric: val_loss
mode: min
trials: 10
epochs: 12
requirements: [lightning]
space:
  lr: {type: float, low: 1e-4, high: 0.1, log: true}
  width: {type: int, low: 16, high: 256, log: true}
