"""A whole cluster in one thread, where a seed decides all that happens. See docs/simulation.md."""
