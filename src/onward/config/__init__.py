"""From a command line and conf/ to typed, frozen settings. Hydra stops here."""
