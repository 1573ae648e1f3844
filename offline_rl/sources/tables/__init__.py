"""Tables of steps, in any order, grouped into episodes without holding the table in memory."""
