"""Carry a plan out: GPUs, supervision, the results folder, and Slurm."""
