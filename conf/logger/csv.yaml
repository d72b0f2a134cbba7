# metrics.csv alone. It is written whichever logger is chosen.
{}
