"""What is trained: models, batches and optimizer groups. Needs torch alone."""
