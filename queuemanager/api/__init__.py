"""The calls that a queue manager serves. Only `grpc.py` and `http/` know how they arrive."""
