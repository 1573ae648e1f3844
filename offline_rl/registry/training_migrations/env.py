"""Alembic runs this file to apply the migrations, on the connection that `Tables` opened."""

from alembic import context

context.configure(**context.config.attributes)
with context.begin_transaction():
    context.run_migrations()
