"""Environments and callbacks for the sample jobs. A job can import whatever lies beside its file."""
