"""Runs sm_90 machine code on the CPU, checks it and estimates its cycles: docs/simulator.md."""

from tests.simulator.module import Fault, Module, Run

__all__ = ["Fault", "Module", "Run"]
