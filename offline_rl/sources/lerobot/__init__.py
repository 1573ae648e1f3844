"""Reads LeRobot datasets of versions 2 and 3, and writes version 3."""
