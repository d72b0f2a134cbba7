"""How busy `onward train` keeps a GPU, and whether it repeats there."""
