# An unchanged Hugging Face fine-tune that evaluates every 8 steps.
# Needs `pip install transformers accelerate`, and downloads 91 MB from Hugging Face.
command: python huggingface.py
metric: eval_loss
mode: min
trials: 6
progress: {key: step, max: 48}
requirements: [transformers, accelerate]
space:
  lr: {type: float, low: 1e-5, high: 3e-3, log: true}
  unfrozen: {type: int, low: 1, high: 3}
  steps: 48
