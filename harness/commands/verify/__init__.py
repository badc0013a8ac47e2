"""`roundtrip verify`: says whether an unmodified training script resumes correctly."""
