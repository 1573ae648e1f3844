"""The actor through which the job's process gives orders to the workers, and hears back."""

import asyncio

from offline_rl.distributed.serialization import RemoteResult


class CommandQueue:
    def __init__(self, workers: int) -> None:
        self._orders: list[asyncio.Queue[bytes | None]] = [asyncio.Queue() for _ in range(workers)]
        self._answers: asyncio.Queue[tuple[int, RemoteResult]] = asyncio.Queue()

    async def ask(self, order: bytes) -> list[RemoteResult]:
        """Every worker's answer, by rank, or else the first failure: the others may be waiting for that worker."""
        for orders in self._orders:
            orders.put_nowait(order)
        answers: dict[int, RemoteResult] = {}
        while len(answers) < len(self._orders):
            rank, answer = await self._answers.get()
            answers[rank] = answer
            if answer.failed:
                return [answer]
        return [answers[rank] for rank in sorted(answers)]

    async def dismiss(self) -> None:
        for orders in self._orders:
            orders.put_nowait(None)

    async def next_order(self, rank: int, answer: RemoteResult | None) -> bytes | None:
        if answer is not None:
            self._answers.put_nowait((rank, answer))
        return await self._orders[rank].get()
