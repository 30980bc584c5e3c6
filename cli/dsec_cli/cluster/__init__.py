"""The embedded cluster: a NATS server and every role, supervised on one host."""
