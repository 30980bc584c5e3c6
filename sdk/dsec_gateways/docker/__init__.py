"""The Docker Engine API. Start reading at `api.py`."""
