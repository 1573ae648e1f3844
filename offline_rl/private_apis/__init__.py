"""Every use of a private name of Ray, torch or Minari, in one module per library."""
