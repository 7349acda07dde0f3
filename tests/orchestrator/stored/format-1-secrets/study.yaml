command: python train.py --hf-token hunter1-hub --login hunter1-database
metric: loss
mode: min
trials: 2
parallel: 1
storage: storage
env:
  DB_PASSWORD: hunter1-database
  # OLD_TOKEN: hunter1-old
space:
  x: {type: float, low: 0, high: 1}
  api_key: hunter1-key
