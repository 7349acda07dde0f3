{
 "trainable": "train.py:fit",
 "metric": "loss",
 "mode": "min",
 "trials": 6,
 "space": {
  "x": {
   "type": "float",
   "low": 0,
   "high": 1
  }
 },
 "searcher": "random",
 "epochs": 4,
 "storage": "storage",
 "score": "best"
}