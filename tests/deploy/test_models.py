"""ModelService through the real nginx, with the deployment's settings."""

import asyncio
import signal

import pytest

from tests.deploy.fleet import running_fleet, until


@pytest.mark.slow
async def test_every_fetch_is_one_whole_version_while_one_replica_dies_and_another_freezes_and_wakes(
    program, compose, s3, tmp_path
):
    async with running_fleet(program("nginx"), compose, s3, tmp_path) as fleet:
        frozen = await fleet.kill_one_and_freeze_another()
        # By then its callers have given up, and repeated their calls. It wakes with their first attempts in hand.
        await asyncio.sleep(11)
        count = len(fleet.published)
        await until(lambda: len(fleet.published) > count)
        frozen.process.send_signal(signal.SIGCONT)
        await fleet.all_served()
