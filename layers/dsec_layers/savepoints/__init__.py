"""Savepoints: a sandbox's files as they were after each step, kept as small deltas.

A savepoint is a copy of the overlay's upper folder, as a tree of `Entry`s. Trees never change, and
each shares all unchanged folders with the one before it, so comparing two costs only what differs.

    tree.py       the tree, and the patch that turns one tree into another
    scan.py       reads the upper folder into a new tree, looking only where it may have changed
    chunks.py     cuts a file's data into chunks, and masks the secrets in them
    secrets.py    finds which secrets a savepoint stands for, and puts their values back
    deltas.py     the stored format: a patch, with the chunks that no earlier delta has
    saved.py      shows a tree as `File`s, so that all code for upper folders can read it
    compare.py    what differs between two trees, as the sandbox saw them on top of its image
    restore.py    undoes those differences in a running sandbox, for a rewind
    reading.py    makes a layer of a savepoint, for a fork, and lists the changes between two
    unified.py    the unified diff of one file
"""
