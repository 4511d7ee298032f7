"""report.html: curves, warnings and rollouts of one run or several, in one file that needs no network."""
