"""Reference models, parity checks and the requirements of each client."""
