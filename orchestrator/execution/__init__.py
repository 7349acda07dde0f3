"""Runs a study on Ray Tune."""
