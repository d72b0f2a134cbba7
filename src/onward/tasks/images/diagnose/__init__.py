"""The rungs of `onward doctor` that know about pictures and classes."""
