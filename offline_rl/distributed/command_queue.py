"""The Ray actor through which the job's process sends commands to the workers and collects their results."""

import asyncio

from offline_rl.distributed.serialization import RemoteResult


class CommandQueue:
    def __init__(self, world_size: int) -> None:
        self._commands: list[asyncio.Queue[bytes | None]] = [asyncio.Queue() for _ in range(world_size)]
        self._results: asyncio.Queue[tuple[int, RemoteResult]] = asyncio.Queue()

    async def broadcast(self, command: bytes) -> list[RemoteResult]:
        """Returns every worker's result, by rank, or only the first failure, since the others may then hang."""
        for commands in self._commands:
            commands.put_nowait(command)
        results: dict[int, RemoteResult] = {}
        while len(results) < len(self._commands):
            rank, result = await self._results.get()
            results[rank] = result
            if result.failed:
                return [result]
        return [results[rank] for rank in sorted(results)]

    async def stop_workers(self) -> None:
        for commands in self._commands:
            commands.put_nowait(None)

    async def next_command(self, rank: int, result: RemoteResult | None) -> bytes | None:
        """Takes the result of a worker's previous command, and waits for its next one. None tells it to stop."""
        if result is not None:
            self._results.put_nowait((rank, result))
        return await self._commands[rank].get()
