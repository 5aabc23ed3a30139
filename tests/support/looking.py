"""Looks at a Manager from outside: through its port, and with the command line."""

import sys

import aiohttp
import anyio
from prometheus_client.parser import text_string_to_metric_families

from reconcilekit.testing.servers import free_port


class Port:
    def __init__(self):
        self.address = f"127.0.0.1:{free_port()}"

    async def get(self, path, **options):
        url = f"http://{self.address}{path}"
        async with aiohttp.request("GET", url, **options) as reply:
            return reply.status, await reply.text()

    async def scrape(self):
        """Gives a function that sums a metric's samples with the given labels."""
        families = text_string_to_metric_families((await self.get("/metrics"))[1])
        return Scrape([sample for family in families for sample in family.samples])

    async def cli(self, *args):
        return await cli(*args, "--http", self.address)


class Scrape(list):
    def __call__(self, name, /, **labels):
        found = [one for one in self if one.name == name and labels.items() <= one.labels.items()]
        assert found, f"no {name} {labels}"
        return sum(one.value for one in found)


async def cli(*args):
    """The exit code, and all that was printed."""
    done = await anyio.run_process([sys.executable, "-m", "reconcilekit", *args], check=False)
    return done.returncode, (done.stdout + done.stderr).decode()
