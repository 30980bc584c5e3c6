"""Other products' APIs, translated to the SDK's calls. `dsec gateway` serves them.

A gateway is a client with one project's credential. It keeps no state of its own.
"""
