"""Records `catch`."""

from recipe import record

if __name__ == "__main__":
    record("sample_tasks.catch:Catch", name="catch", episodes=3000, policy="random")
