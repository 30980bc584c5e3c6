"""What one sandbox may take of an egress proxy. Sandboxes share no limit that one could use up."""

MAX_CONNECTIONS = 256
CONNECTS_PER_SECOND = 100
CONNECTS_AT_ONCE = 8192
"""Further ones wait. A closed connection keeps a port of the host for a minute, of about 28,000."""
MAX_QUERIES = 128
"""That wait. A further one is dropped, and its client asks again."""
MAX_LOOKUPS = 8
CHUNKS_PER_TURN = 4
"""What a sandbox's connections move together before other sandboxes' have their turn."""
PARSING_SHARE = 0.2
PARSING_SECONDS_AT_ONCE = 0.05
"""Of the proxy's CPU time, to read the hosts in a sandbox's requests. Further requests wait."""

DESCRIPTORS_PER_SANDBOX = 8 + 2 * MAX_CONNECTIONS + 4 * MAX_LOOKUPS
MAX_PROXY_SANDBOXES = 250
