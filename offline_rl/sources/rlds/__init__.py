"""Reads RLDS datasets from their TFRecord files, without TensorFlow."""
