"""Alembic runs this file to apply the migrations, on the connection that `database.transaction` opened."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
with context.begin_transaction():
    context.run_migrations()
