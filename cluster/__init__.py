"""Runs a study as a job on a Ray cluster or on Kubernetes. `launcher` defines the interface of both."""
