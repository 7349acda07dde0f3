"""Runs a study on Kubernetes, as a RayJob of KubeRay."""
