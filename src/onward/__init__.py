"""Train and fine-tune image classifiers. Stop at any moment, resume to the same bits."""
