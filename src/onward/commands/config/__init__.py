"""From a command line and conf/ to checked, plain settings."""
