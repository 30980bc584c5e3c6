"""The vocabulary that every part of dsec shares, and the log that carries it."""
