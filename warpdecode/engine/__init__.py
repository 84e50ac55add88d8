"""The engine, which turns token ids into token ids in a process of its own.

Start at engine.py: each step, the scheduler makes a plan (plan.py) and the runner computes it.
"""
