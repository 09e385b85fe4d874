"""The GPUs of a Cluster's workers: a bundle of one placement group for each.

An actor asks for a sliver of its worker's bundle. Ray then gives it that GPU's id, and any number of engines fit.
Ray ends the actors of a group that is removed, so this group stays whole while CPUs are lent or workers move.
"""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raybp.cluster import compat
from raybp.cluster.callers import Callers
from raybp.cluster.reservation import GRANT_SECONDS, Reservation, current_job, fitting, may_grow, wait_for
from raybp.cluster.resources import LEAST, Resources, resources_text
from raybp.errors import ClusterError

_SLIVER = 0.0001  # The least that Ray counts.


class Gpus:
    """group: a user's, or None to reserve what is `named`, apart from CPUs and memory."""

    def __init__(self, group: Any, named: Resources, wait: float | None, private: bool) -> None:
        self._group, self._is_own, self._job = group, group is None, current_job()
        self._wait, self._is_private = wait, private
        self.each = {"GPU": 1.0} | {name: named[name] for name in named.keys() - {"CPU", "memory"}}
        self.bundles: list[int] = []

    def acquire(self, workers: int | None) -> None:
        """Get a bundle for each worker. By default there is a worker for each free GPU."""
        if not self._is_own:
            return self._choose(workers)
        count = workers or max(self._room(compat.free_resources().values()), 1)
        reason, fits = self._shortage(count)
        if not fits and self._wait is None and not may_grow():
            raise ClusterError(f"{reason}. {self._advice(count)}")
        self._group, self.bundles = placement_group([self.each] * count, "SPREAD"), list(range(count))
        # On a private Ray only this program can hold them, so a longer wait would be for itself.
        self._wait_for_group(GRANT_SECONDS if self._is_private and self._wait is None else self._wait)

    def nodes(self) -> dict[int, str]:
        """Return the node of each bundle that has one. Ray moves those of a dead node; wait if that is all of them."""
        found = placement_group_table(self._group).get("bundles_to_node_id", {})
        live = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        if nodes := {bundle: found[bundle] for bundle in self.bundles if found.get(bundle) in live}:
            return nodes
        self._wait_for_group(self._wait)
        return {
            bundle: placement_group_table(self._group)["bundles_to_node_id"][bundle]
            for bundle in self.bundles
        }

    def actor_options(self, bundle: int) -> dict[str, Any]:
        return {
            "num_gpus": _SLIVER,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, bundle),
        }

    def close(self) -> None:
        if self._is_own and self._group is not None and current_job() == self._job:
            with contextlib.suppress(ray.exceptions.RayError):  # Ray removes it when this job ends.
                remove_placement_group(self._group)

    def _wait_for_group(self, wait: float | None) -> None:
        wait_for(self._group, lambda: self._shortage(len(self.bundles)), wait)

    def _choose(self, workers: int | None) -> None:
        """Take those bundles of the user's group whose GPU no task or actor fills."""
        given = [index for index, bundle in enumerate(self._group.bundle_specs) if bundle.get("GPU")]
        deadline = time.monotonic() + GRANT_SECONDS  # Ray's account of a new group comes late.
        while True:
            free = {name for each in compat.free_resources().values() for name in each if each[name]}
            usable = [index for index in given if f"GPU_group_{index}_{self._group.id.hex()}" in free]
            if len(usable) >= min(workers or len(given), len(given)) or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        if len(usable) < (workers or 1):
            raise ClusterError(
                f"Each of {workers or 'the'} workers needs a bundle with a free GPU, but the placement group has "
                f"{len(usable)}."
            )
        self.bundles = usable[:workers]

    def _room(self, nodes: Iterable[Resources]) -> int:
        """Count the workers that fit. A fraction of a GPU cannot lie on two."""
        room, share = 0, self.each["GPU"]
        for node in nodes:
            whole, part = divmod(node.get("GPU", 0), 1)
            usable = whole if share >= 1 else (whole * int(1 / share + 1e-9) * share + part)
            room += fitting(self.each, node | {"GPU": usable})
        return room

    def _totals(self) -> list[Resources]:
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def _shortage(self, count: int) -> tuple[str, bool]:
        """Return what keeps the workers waiting, and whether the cluster is large enough for them."""
        totals, place = self._totals(), "this machine" if self._is_private else "the cluster"
        gpus, room = sum(each.get("GPU", 0) for each in totals), self._room(totals)
        asked = "1 worker needs" if count == 1 else f"{count:,} workers each need"
        has = f"{asked} {resources_text(self.each)}, but {place} has {gpus:g} GPU{'s' * (gpus != 1)}"
        if room >= count:
            return f"{has}, and other work holds too many of them", True
        return has + f", with room for {room:,}" * (room != gpus), False

    def _advice(self, count: int) -> str:
        gpus = int(sum(each.get("GPU", 0) for each in self._totals()))
        if not gpus:
            return "Use device='cpu', or give the address of a cluster that has GPUs."
        if self.each.keys() != {"GPU"}:
            return "Ask for fewer workers or resources."
        share = 1000 // math.ceil(count / gpus) / 1000
        return f"Ask for fewer workers, or let them share with the resources GPU={share:g}."


class GpuReservation(Reservation):
    """CPUs and memory for workers that are wherever their GPUs are. They share them with other work until granted."""

    def __init__(self, gpus: Gpus, named: Resources, wait: float | None, callers: Callers) -> None:
        super().__init__({name: named[name] for name in named.keys() - gpus.each.keys()}, wait, callers)
        self._gpus = gpus

    def choices(self, live: set[str]) -> set[str]:
        return live.intersection(self._hosts)

    def move_off(self, live: Collection[str], avoided: set[str]) -> None:
        with self._lock:
            while Counter(self._gpus.nodes().values()) != Counter(self._hosts):
                self._take(self.workers)
                self._enlarge()

    def _take(self, count: int) -> None:
        """Start from the least, since a node that Ray has moved a bundle to may be smaller."""
        self._hurry_siblings()
        self._hosts, self._each = list(self._gpus.nodes().values()), LEAST | self._named
        self._pin(self._each)
