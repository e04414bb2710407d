"""The code that turns settings into batch sizes, and cuts a run into updates. None of it loads torch."""
