"""Copies a study's journal and files to MLflow, from a process of its own."""
