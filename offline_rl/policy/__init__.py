"""Raw observation in, environment action out."""
