"""The faults. Each ends by itself, and says whether it struck anything."""

import collections
import itertools
import math
import signal

import anyio

# How often each is in a deck, which is played out before it is shuffled again.
_DECK = {
    "restart_both": 2,
    "restart_api_server": 1,
    "restart_etcd": 1,
    "compact": 4,
    "rotate_token": 4,
    "sigkill": 4,
    "sigterm": 4,
    "refuse": 4,
    "stall_requests": 4,
    "hold_watches": 4,
    "cut_watches": 6,
    "lose_replies": 4,
    "answer_errors": 6,
    "restart_members": 1,
    "member_refuses": 4,
    "member_stalls": 4,
    "member_vanishes": 2,
    "rotate_member_token": 4,
    "member_leaves": 4,
    "break_member_secret": 4,
    # Rare, because it takes up to two minutes to notice.
    "silence_watches": 1,
}
_MOST_AT_ONCE = 10
# Long enough that a member's next probe is sure to fail.
_VANISHED_SECONDS = 15
_BROKEN_CONFIGS = ["{", {"bearerToken": "wrong"}, {"tlsClientConfig": {"insecure": True}}]


def rounds(rng, owed):
    """Endless lists of faults that are to overlap, each about as long as `owed()` asks."""
    cards = [name for name, count in _DECK.items() for _ in range(count)]
    deck = (name for _ in itertools.count() for name in rng.sample(cards, len(cards)))
    while True:
        names = list(itertools.islice(deck, max(1, min(math.ceil(owed()), _MOST_AT_ONCE))))
        # Silence comes alone, or another fault would end the watch before the replica had to.
        if others := [name for name in names if name != "silence_watches"]:
            yield others
        if others != names:
            yield ["silence_watches"]


class Faults:
    def __init__(self, cluster, tokens, replicas, members, lease_duration):
        self._cluster = cluster
        self._tokens = tokens
        self._replicas = replicas
        self._lease_duration = lease_duration
        self._members = members
        self._turns = collections.defaultdict(anyio.Lock)

    async def restart_both(self, _):
        return await self._in_turn(self._cluster, self._cluster.plane.restart)

    async def restart_api_server(self, _):
        return await self._in_turn(self._cluster, self._cluster.restart_api_server)

    async def restart_etcd(self, _):
        return await self._in_turn(self._cluster, self._cluster.restart_etcd)

    async def rotate_token(self, _):
        return await self._in_turn(self._tokens, self._tokens.rotate)

    async def compact(self, rng):
        """Keeps a replica's watch away until etcd has forgotten where it was."""
        proxy = rng.choice(self._replicas).proxy
        # Or the end of a refusal, which heals everything, could let the watch back in early.
        async with self._turns[proxy]:
            stall = proxy.stall(path="/configmaps", watch=True)
            proxy.cut_watches(path="/configmaps")
            await self._pause(rng)
            await self._cluster.compact()
            stall.release()
        return stall.hits

    async def sigkill(self, rng):
        return await self._replace(rng, signal.SIGKILL)

    async def sigterm(self, rng):
        return await self._replace(rng, signal.SIGTERM)

    async def refuse(self, rng):
        return await self._refuse(rng, rng.choice(self._replicas).proxy)

    async def stall_requests(self, rng):
        return await self._for_a_while(rng, rng.choice(self._replicas).proxy.stall())

    async def hold_watches(self, rng):
        proxy = rng.choice(self._replicas).proxy
        path = rng.choice(["", "/gadgets", "/configmaps", "/leases"])
        return await self._for_a_while(rng, proxy.hold_watches(path=path))

    async def cut_watches(self, rng):
        return rng.choice(self._replicas).proxy.cut_watches(mid_line=rng.random() < 0.5)

    async def silence_watches(self, rng):
        return rng.choice(self._replicas).proxy.silence_watches()

    async def lose_replies(self, rng):
        proxy = rng.choice(self._replicas).proxy
        path = rng.choice(["", "/gadgets", "/configmaps", "/leases"])
        method = "PUT" if path == "/leases" else "PATCH"
        return await self._for_a_while(rng, proxy.lose_reply(method=method, path=path))

    async def answer_errors(self, rng):
        proxy = rng.choice(self._replicas).proxy
        status = rng.choice([401, 429, 500, 502, 503])
        fault = proxy.answer(status, retry_after=1 if status == 429 else None, html=status == 502)
        proxy.cut_watches()
        return await self._for_a_while(rng, fault)

    async def restart_members(self, _):
        plane = self._members[0].cluster.plane
        return await self._in_turn(plane, plane.restart)

    async def member_refuses(self, rng):
        return await self._refuse(rng, rng.choice(self._members).proxy)

    async def member_stalls(self, rng):
        """It takes connections, and sends nothing until the fault is over."""
        proxy = rng.choice(self._members).proxy
        async with self._turns[proxy]:
            faults = proxy.stall(), proxy.hold_watches()
            await self._pause(rng)
            proxy.heal()
        return any(fault.hits for fault in faults)

    async def member_vanishes(self, rng):
        """As behind a firewall that forgets connections: the watches that were open stay dead."""
        proxy = rng.choice(self._members).proxy
        async with self._turns[proxy]:
            stall = proxy.stall()
            proxy.silence_watches()
            await anyio.sleep(_VANISHED_SECONDS)
            proxy.heal()
        return stall.hits

    async def rotate_member_token(self, rng):
        member = rng.choice(self._members)
        return await self._in_turn(member, member.tokens.rotate)

    async def member_leaves(self, rng):
        member = rng.choice(self._members)
        return await self._until_rejoined(rng, member, member.leave)

    async def break_member_secret(self, rng):
        member, config = rng.choice(self._members), rng.choice(_BROKEN_CONFIGS)
        return await self._until_rejoined(rng, member, lambda: member.join(config))

    async def _until_rejoined(self, rng, member, act):
        async with self._turns[member]:
            await act()
            await self._pause(rng)
            await member.join()
        return True

    async def _refuse(self, rng, proxy):
        async with self._turns[proxy]:
            proxy.refuse()
            await self._pause(rng)
            proxy.heal()
        return True

    async def _in_turn(self, target, act):
        async with self._turns[target]:
            await act()
        return True

    async def _replace(self, rng, how):
        # The first is spared: in a process that is always young, no leak would show.
        replica = rng.choice(self._replicas[1:])
        async with self._turns[replica]:
            was_alive = await replica.end(how)
            await self._pause(rng)
            await replica.start()
        return was_alive

    async def _for_a_while(self, rng, fault):
        await self._pause(rng)
        fault.release()
        return fault.hits

    async def _pause(self, rng):
        """Some outages leave the Lease alone, some stop the passes, and some move the slots."""
        await anyio.sleep(rng.uniform(0.1, 1.4) * self._lease_duration)
