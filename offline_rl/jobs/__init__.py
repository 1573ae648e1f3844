"""The public verbs, each a thin function over the folders below."""
