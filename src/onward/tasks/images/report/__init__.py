"""The part of a report that is about pictures and classes."""
