"""Code that runs inside a trial's own processes, and connects other libraries to Schuss."""
