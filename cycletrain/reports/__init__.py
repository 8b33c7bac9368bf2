"""The self-contained HTML pages: a run's report, and the comparison of several."""
