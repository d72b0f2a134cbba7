# Every combination once.
{}
