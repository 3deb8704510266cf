"""Records the conformance corpus. Runs under Python 3.10, with MXNet 1.9.1."""
