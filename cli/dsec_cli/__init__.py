"""The dsec command, and the embedded cluster that it starts."""
