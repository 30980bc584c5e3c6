"""The control plane: five independent services that follow the log and append to it."""
