"""The path that robot formats share: from their keys to roles, and from there to episodes."""
