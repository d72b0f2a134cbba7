"""`onward review`: wrong labels, outliers and duplicates."""
