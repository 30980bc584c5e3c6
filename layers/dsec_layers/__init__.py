"""Layers: how files become immutable EROFS blobs, and where the blobs are kept."""
