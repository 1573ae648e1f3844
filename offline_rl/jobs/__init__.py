"""The verbs: record, train, evaluate."""
