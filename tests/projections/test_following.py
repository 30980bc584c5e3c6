"""The order in which a follower gets the two streams."""

from itertools import count

from msgspec.structs import replace

from dsec_events.log.stream import EVENTS, Stream
from dsec_events.model import events as ev
from tests.projections.cluster import admission, exited, start, step


async def test_a_reward_never_overtakes_the_step_before_it(cluster, monkeypatch):
    end, numbers = Stream.end, count(1)

    async def end_after_a_rewarded_step(stream):
        """The projector has just found the end of the steps."""
        if stream.name == EVENTS:
            number, cluster.now = next(numbers), cluster.now + 1
            await cluster.append(replace(step(number, result=exited()), started_at=cluster.now - 1))
            await cluster.append(ev.Graded("default", "a", f"g{number}", number))
        return await end(stream)

    await cluster.append(*admission("a", job="j"), *start("a"))
    async with cluster.projector(), cluster.client() as client:
        monkeypatch.setattr(Stream, "end", end_after_a_rewarded_step)
        seen = []
        async for update in client.job("j").follow():
            seen.append(update.event.data.get("grader") if update.event else update.step.step)
            if "g5" in seen:
                break
        assert seen == [*[None] * 5, 1, "g1", 2, "g2", 3, "g3", 4, "g4", 5, "g5"]
        caught_up = [each async for each in client.job("j").follow(wait=False)]
        assert len(caught_up) >= len(seen)
