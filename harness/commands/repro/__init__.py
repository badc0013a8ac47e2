"""`roundtrip repro`: from a failing scenario to a script that shows the defect with nothing of ours."""
