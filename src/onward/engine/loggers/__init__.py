"""Loggers that continue one curve across resumes."""
