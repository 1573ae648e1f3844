"""What logged episodes say about a policy, with no environment."""
