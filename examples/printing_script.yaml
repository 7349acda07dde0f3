# An unchanged PyTorch script that prints Keras-style lines. Each trial has a best.pt of its own,
# and `schuss best printing_script.yaml --download winner` brings the winner's.
command: python printing_script.py
metric: val_loss
mode: min
score: best
trials: 10
epochs: 12
space:
  lr: {type: float, low: 1e-4, high: 0.1, log: true}
  width: {type: int, low: 16, high: 256, log: true}
