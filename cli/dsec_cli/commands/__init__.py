"""The commands, a module for each group. What only one command needs, it imports itself."""
