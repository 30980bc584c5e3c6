"""A sandbox's way out: the node carries what its policy allows, and nothing else exists.

Egress proxies carry the traffic, in processes that outlive the agent: start at `proxy.py`. The
agent's side begins at `border.py`. This file imports neither, so that a proxy starts quickly.
"""
