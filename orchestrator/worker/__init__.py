"""Runs one trial on one machine: its process, folder, reports and checkpoints. It imports no Ray."""
