"""The `microvm` and `vm` backends: a container's plan, carried out under a kernel of its own."""
