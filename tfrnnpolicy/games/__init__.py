"""Playing a game against an opponent: fixed ones, and self-play."""
