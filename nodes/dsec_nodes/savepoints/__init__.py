"""Takes the savepoints of a running container. `dsec_layers.savepoints` has their format.

    fanotify.py     the kernel's reports of what was written to the container's disk
    mappings.py     the files that its processes can write to with no such report
    tracker.py      combines these to read only what changed, and stores the delta
    volumes.py      shows a composition's volume to a tracker
    together.py     saves several trackers' files as of one instant
    shells.py       asks a persistent shell for its state

All but the last block. `dsec_nodes.exec.savepoints` decides when they run, and logs the result.
"""
