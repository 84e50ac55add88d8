"""Charges a stretch of the device's time to its kernels."""

from collections.abc import Callable, Iterable

import torch
from torch.profiler import ProfilerActivity

Profile = dict[str, dict[str, float]]
_NAME_LENGTH = 60


def charge(launches: Iterable[tuple[str, float, float]], num_steps: int) -> Profile:
    """Take each launch's name, start and end in µs, and return each kernel's sums for one step.

    Dependent launches overlap, so a kernel is charged from the end of the one before it. `idle_us`
    is the part of that before it had started, as when the host is behind.
    """
    launches = sorted(launches, key=lambda launch: launch[2])
    kernels: Profile = {}
    clock = min(start for _, start, _ in launches)
    for name, start, end in launches:
        sums = kernels.setdefault(name, {"launches": 0, "us": 0, "idle_us": 0})
        sums["launches"] += 1
        sums["us"] += end - clock
        sums["idle_us"] += max(start - clock, 0)
        clock = end
    return {
        name: {field: round(value / num_steps, 1) for field, value in sums.items()}
        for name, sums in sorted(kernels.items(), key=lambda item: -item[1]["us"])
    }


def profile(step: Callable[[], object], num_steps: int, device: str) -> Profile:
    wait = torch.get_device_module(device).synchronize
    wait()
    activity = getattr(ProfilerActivity, device.upper())
    with torch.profiler.profile(activities=[activity], acc_events=True) as trace:
        for _ in range(num_steps):
            step()
        wait()
    launches = [
        (event.name[:_NAME_LENGTH], event.time_range.start, event.time_range.end)
        for event in trace.events()
        if event.device_type.name == device.upper()
    ]
    return charge(launches, num_steps)


def describe(kernels: Profile) -> str:
    """Kernels under half a percent are in the total, and in the JSON."""
    total_us = sum(sums["us"] for sums in kernels.values())
    lines = [f"  {'launches':>8} {'µs':>9} {'idle µs':>8}  of {total_us:.0f} µs"]
    lines += [
        f"  {sums['launches']:8.0f} {sums['us']:9.0f} {sums['idle_us']:8.0f}  {name}"
        for name, sums in kernels.items()
        if sums["us"] >= total_us / 200
    ]
    return "\n".join(lines)
