"""The harness around a trial: a Ray actor that supervises a process that runs the user's code."""
