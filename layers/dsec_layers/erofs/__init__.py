"""Reads and writes EROFS, the file system that a layer is."""

from dsec_layers.erofs.reader import Erofs, Extents, Inode, Reader, reader_of

__all__ = ["Erofs", "Extents", "Inode", "Reader", "reader_of"]
