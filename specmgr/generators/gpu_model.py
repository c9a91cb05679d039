"""A coarse model of a GPU, which says what fits it and ranks configs before any has run.

Its constants are round figures that hold for recent chips of both vendors to within a small factor.
The search corrects the rest from measurements.
"""

from dataclasses import dataclass, replace

import numpy as np

from specmgr.iree.target import Chip
from specmgr.search.space import Column, Estimate

GLOBAL_BYTES_PER_CYCLE = 32
SHARED_BYTES_PER_CYCLE = 128
CACHE_LINE_BYTES = 128
BASE_REGISTERS = 24
LATENCY_CYCLES = 600

_USUAL_COMPUTE_UNITS = 128
_WORKGROUPS_PER_UNIT = 32
_WORKGROUP_START_CYCLES = 100


@dataclass(frozen=True)
class Demand:
    """What each config asks of the chip."""

    workgroups: Column
    threads: Column
    registers: Column
    shared_bytes: Column
    steps: Column
    """How often a workgroup waits for memory."""
    busy_cycles: Column
    """How long one workgroup would keep a compute unit busy, if it never waited."""


def compute_units(chip: Chip) -> int:
    return chip.compute_units or _USUAL_COMPUTE_UNITS


def share_of_part(chip: Chip, parts: int) -> Chip:
    """Return as much of a chip as each part of a split reduction gets."""
    return replace(chip, compute_units=max(compute_units(chip) // parts, 1)) if parts > 1 else chip


def register_limit(chip: Chip, threads: int) -> int:
    return min(chip.registers, chip.unit_registers // threads)


def estimate(chip: Chip, demand: Demand, **traits: Column) -> Estimate:
    units = compute_units(chip)
    limit = np.minimum(chip.registers, chip.unit_registers / demand.threads)
    by_registers = chip.unit_registers / (np.minimum(demand.registers, limit) * demand.threads)
    unit_shared_bytes = chip.unit_shared_bytes or chip.shared_memory_bytes
    by_shared_memory = unit_shared_bytes / np.maximum(demand.shared_bytes, 1)
    by_threads = np.minimum(chip.unit_threads / demand.threads, _WORKGROUPS_PER_UNIT)
    room = np.minimum.reduce([by_registers, by_shared_memory, by_threads])
    per_unit = np.ceil(demand.workgroups / units)
    resident = np.clip(np.floor(room), 1, per_unit)
    subgroups = resident * np.ceil(demand.threads / chip.subgroup_sizes[0])
    busy = per_unit * (demand.busy_cycles + _WORKGROUP_START_CYCLES) / np.minimum(subgroups / chip.simds, 1)
    waiting = np.ceil(per_unit / resident) * demand.steps * LATENCY_CYCLES
    pressure = demand.registers / limit
    return Estimate(
        cost=(busy + waiting) * np.maximum(pressure, 1) ** 2,
        traits={
            "threads": demand.threads,
            "register_pressure": pressure,
            "shared_bytes": demand.shared_bytes + 1,
            "resident_subgroups": subgroups,
            "workgroups_per_unit": demand.workgroups / units,
            "last_wave_use": demand.workgroups / (units * resident * np.ceil(per_unit / resident)),
            "busy_cycles": busy,
            "waiting_cycles": waiting,
            **traits,
        },
    )
