"""E2B's two APIs: the REST API for sandboxes and templates, and that of envd, its guest agent.

`api.py` has the routes. All that must outlive the gateway is in the cluster: a sandbox's settings
in its annotations, its timeout in its lifetime, and a template in an image.
"""
