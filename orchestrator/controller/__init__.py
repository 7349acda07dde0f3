"""Decides what runs, stops, is retried and is kept. It imports neither Ray nor MLflow."""
